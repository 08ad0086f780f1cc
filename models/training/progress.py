"""Progress of a run's training, with the time remaining for all of its streams."""

import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Callback

from models.run import Run
from models.stream_names import APPEARANCE

_REFRESH_SECONDS = 0.5


class RunProgress(Callback):
    """Rewrites one line in a terminal, and otherwise prints a line per epoch.

    The estimate assumes that an epoch of a later stream takes as long as one of the current stream.
    """

    def __init__(self, run: Run, pending_streams: Sequence[str]) -> None:
        self._epoch_counts = {
            name: run.get_stream(name).schedule.epochs or 0
            for name in pending_streams
            if name != APPEARANCE
        }
        self._suffix = f", then {APPEARANCE}" if APPEARANCE in pending_streams else ""
        self._is_terminal = sys.stdout.isatty()

    def track_stream(self, name: str) -> "RunProgress":
        names = list(self._epoch_counts)
        self._name, self._metrics = name, ""
        self._later_epoch_count = sum(
            map(self._epoch_counts.__getitem__, names[names.index(name) + 1 :])
        )
        self._start: tuple[float, float] | None = None  # time and epoch, after the first batch
        self._refresh_time = 0.0
        return self

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        epoch = trainer.current_epoch + (arguments[-1] + 1) / trainer.num_training_batches
        self._start = self._start or (time.monotonic(), epoch)
        if self._is_terminal and time.monotonic() > self._refresh_time:
            self._refresh_time = time.monotonic() + _REFRESH_SECONDS
            self._print_status(trainer, epoch)

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        if self._start:  # callbacks end an epoch before the module has computed its metrics
            self._report_epoch(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._report_epoch(trainer, module)
        if self._is_terminal and trainer.is_global_zero:
            print()

    def _report_epoch(self, trainer: Trainer, module: Any) -> None:
        self._metrics = "".join(f"{key} {value:.3f}, " for key, value in module.curves[-1].items())
        self._print_status(trainer, len(module.curves))

    def _print_status(self, trainer: Trainer, epoch: float) -> None:
        if not trainer.is_global_zero:
            return
        epoch_count, remaining = self._epoch_counts[self._name], "?"
        if self._start and epoch > self._start[1]:
            epoch_seconds = (time.monotonic() - self._start[0]) / (epoch - self._start[1])
            seconds = epoch_seconds * (epoch_count - epoch + self._later_epoch_count)
            remaining = str(timedelta(seconds=round(seconds)))
        line = (
            f"  {self._name}, epoch {int(epoch)}/{epoch_count}: {self._metrics}"
            f"{remaining} remaining{self._suffix}"
        )
        if self._is_terminal:  # without wrapping, which would defeat the carriage return
            print(f"\r\x1b[?7l{line}\x1b[K\x1b[?7h", end="", flush=True)
        else:
            print(line, flush=True)
