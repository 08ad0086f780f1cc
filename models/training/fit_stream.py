"""Lightning Trainer setup, and training of one stream from its latest checkpoint."""

import json
import logging
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from models.data.loader import BatchLoader, ClipDataset
from models.data.sampler import TrainingSampler
from models.data.splits import Split
from models.devices import configure_malloc, get_ranks, is_first_rank, select_precision
from models.run import Run
from models.streams import StreamNetwork
from models.training.acceleration import accelerate_network
from models.training.lightning_module import StreamClassifier
from models.training.progress import RunProgress
from models.training.slurm import SlurmStepEnvironment
from pipeline.errors import JoloError
from pipeline.utils.files import create_atomic_path, write_atomically

# The CPU accumulates gradients over micro-batches, which bounds memory and fits the caches.
_CPU_MICRO_BATCH_SIZE = 16


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Writes atomically, and loads only tensors and primitive types."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with create_atomic_path(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise JoloError(f"{path}: corrupt. Delete it to retrain this stream") from error


class _TorchrunEnvironment(TorchElasticEnvironment):
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """The launcher's variables define the ranks, so there is no setting to compare."""


def _resolve_precision(run: Run, device: torch.device) -> Any:
    precision = run.model_config.recipe.precision
    return select_precision(device) if precision == "auto" else precision


def _build_trainer(
    run: Run, name: str, device: torch.device, accumulation_count: int, progress: Callback
) -> Trainer:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", module="lightning")
    directory, ranks = run.get_stream_directory(name), get_ranks()
    strategy: DDPStrategy | str = "auto"
    environment: Any = LightningEnvironment()  # one process, regardless of the Slurm allocation
    if ranks.world_size > 1:
        environment = SlurmStepEnvironment() if ranks.launcher == "srun" else _TorchrunEnvironment()
        # Lightning indexes this list by the local rank.
        strategy = DDPStrategy(parallel_devices=[device] * (ranks.local_rank + 1))
    checkpointer = ModelCheckpoint(
        directory, "checkpoint", save_on_train_epoch_end=True, enable_version_counter=False
    )
    csv_logger = CSVLogger(directory, "logs")  # a new version per restart, so none is overwritten
    tensorboard_logger = TensorBoardLogger(directory, "tensorboard", "", default_hp_metric=False)
    return Trainer(
        accelerator=device.type,
        devices=1,
        strategy=strategy,
        precision=_resolve_precision(run, device),
        max_epochs=run.get_stream(name).schedule.epochs,
        accumulate_grad_batches=accumulation_count,
        logger=[csv_logger, tensorboard_logger],
        callbacks=[checkpointer, progress],
        plugins=[_AtomicCheckpointIO(), environment],
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )


def _build_sampler(
    run: Run, clips: ClipDataset, split: Split, device: torch.device
) -> tuple[TrainingSampler, int]:
    """Return the sampler, and the number of one rank's batches in an optimizer step."""
    schedule, world_size = clips.stream.schedule, get_ranks().world_size
    assert schedule.epochs and schedule.batch_size
    train_indices, validation_indices = (
        np.flatnonzero([clip_id in subset for clip_id in clips.ids])
        for subset in (set(split.train_ids), set(split.validation_ids))
    )
    holdout_end_epoch = schedule.epochs
    if holdout_count := np.isin(train_indices, validation_indices).sum():
        holdout_until = run.model_config.recipe.holdout_until
        holdout_end_epoch = min(round(holdout_until * schedule.epochs), schedule.epochs - 1)
        if holdout_count == len(train_indices):  # no clip would remain to train on
            holdout_end_epoch = 0
    rank_batch_size = min(schedule.batch_size, len(train_indices)) / world_size
    accumulation_count = math.ceil(rank_batch_size / _CPU_MICRO_BATCH_SIZE)
    accumulation_count = accumulation_count if device.type == "cpu" else 1
    batch_size = max(round(rank_batch_size / accumulation_count), 1)
    step_batch_count = world_size * accumulation_count
    sampler = TrainingSampler(
        clips.person_counts,
        train_indices,
        validation_indices,
        holdout_end_epoch,
        batch_count=math.ceil(len(train_indices) / batch_size / step_batch_count)
        * step_batch_count,
        batch_size=batch_size,
        seed=run.seed,
    )
    return sampler, accumulation_count


def fit_stream(
    run: Run, network: StreamNetwork, loader: BatchLoader, split: Split, progress: RunProgress
) -> None:
    """Train `network`, resuming from the stream's checkpoint if it has one, and save it."""
    stream, device, curves = loader.dataset.stream, loader.device, []
    name, directory = stream.name, run.get_stream_directory(stream.name)
    checkpoint_path = directory / "checkpoint.ckpt"
    if is_first_rank() and not checkpoint_path.exists():
        (directory / "validation.npz").unlink(missing_ok=True)  # of deleted weights
    if stream.schedule.epochs:
        configure_malloc()
        sampler, accumulation_count = _build_sampler(run, loader.dataset, split, device)
        classifier = StreamClassifier(
            network,
            stream.schedule,
            loader=loader,
            sampler=sampler,
            scores_path=directory / "validation.npz",
        )
        accelerate_network(network, loader, sampler, _resolve_precision(run, device))
        trainer = _build_trainer(run, name, device, accumulation_count, progress.track_stream(name))
        try:
            trainer.fit(classifier, ckpt_path=checkpoint_path if checkpoint_path.exists() else None)
        except SystemExit as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # Lightning exits silently on it
                raise error.__context__ from None
            raise
        except torch.distributed.DistBackendError as error:
            if "Duplicate GPU" not in str(error):
                raise
            raise JoloError(
                f"{get_ranks().local_world_size} processes on this node share a GPU. "
                "Start one task per GPU"
            ) from error
        curves = classifier.curves
    if is_first_rank():
        write_atomically(directory / "curves.json", json.dumps(curves))
        run.save_weights(name, network.state_dict())
        checkpoint_path.unlink(missing_ok=True)
