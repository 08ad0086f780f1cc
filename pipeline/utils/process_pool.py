"""A process pool that tolerates workers that hang or crash."""

import math
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from pebble import ProcessExpired, ProcessPool

from pipeline.errors import JoloError
from pipeline.utils.interrupts import defer_interrupts
from pipeline.utils.watchdog import enforce_timeout, exit_with_parent

Item = TypeVar("Item")
DEFAULT_TIMEOUT_SECONDS = 120  # without a heartbeat, which each frame and packet sends
_POLL_SECONDS = 0.25  # bounds the delay of an interrupt

_worker_function: Callable[[Any], Any]  # per worker process; pickled once, not with every item


def count_usable_cores() -> int:
    """Return the minimum of the CPU affinity, the Slurm allocation and the cgroup CPU quota."""
    core_counts = [len(os.sched_getaffinity(0))]
    if slurm_cpu_count := os.environ.get("SLURM_CPUS_PER_TASK"):
        core_counts.append(int(slurm_cpu_count))
    if (cgroup_file := Path("/sys/fs/cgroup/cpu.max")).exists():
        quota, period = cgroup_file.read_text().split()
        if quota != "max":
            core_counts.append(math.ceil(int(quota) / int(period)))
    return min(core_counts)


def wait_for_any(futures: Iterable[Future[Any]]) -> set[Future[Any]]:
    """Return the completed futures, or none after a short timeout."""
    return wait(futures, timeout=_POLL_SECONDS, return_when=FIRST_COMPLETED).done


def _initialize_worker(function: Callable[[Any], Any], niceness: int) -> None:
    global _worker_function
    _worker_function = function
    os.nice(niceness)
    exit_with_parent()


def _process_item(item: Any, timeout_seconds: int) -> Any:
    with enforce_timeout(timeout_seconds):
        return _worker_function(item)


class WorkerPool:
    """Spawned workers that apply one function. A failure affects only the item that caused it."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        worker_count: int,
        timeout_seconds: int = DEFAULT_TIMEOUT_SECONDS,
        niceness: int = 0,
    ) -> None:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the workers already occupy every core
        context: Any = multiprocessing.get_context("spawn")
        self._pool = ProcessPool(
            worker_count,
            initializer=_initialize_worker,
            initargs=[function, niceness],
            context=context,
        )
        self._timeout_seconds = timeout_seconds
        self.capacity = 2 * worker_count + 4  # in-flight items needed to saturate the workers

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._pool.stop()
        self._pool.join()

    def map_unordered(self, items: Iterable[Item]) -> Iterator[list[tuple[Item, Any]]]:
        """Yield the completed (item, result or JoloError) pairs, at least once per second."""
        pending = iter(items)
        running: dict[Future[Any], Item] = {}
        while True:
            with defer_interrupts():
                for item in islice(pending, self.capacity - len(running)):
                    running[self.submit(item)] = item
                if not running:
                    return
                completed = [(running.pop(f), self.get_result(f)) for f in wait_for_any(running)]
            yield completed

    def submit(self, item: Any) -> "Future[Any]":
        # The first call starts the workers, which inherit the mask and so ignore an early SIGINT.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            return self._pool.schedule(_process_item, [item, self._timeout_seconds])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def get_result(self, future: "Future[Any]") -> Any:
        """Return a completed future's result, or its failure as a JoloError."""
        try:
            return future.result()
        except JoloError as error:
            return error
        except ProcessExpired as error:
            if error.exitcode == -signal.SIGALRM:
                return JoloError(f"timed out: no progress for {self._timeout_seconds} s")
            return JoloError(f"the worker crashed or was killed (exit code {error.exitcode})")
        except Exception as error:
            if not self._pool.active:
                raise JoloError(f"the worker processes cannot run: {error}") from error
            return JoloError(f"unexpected {type(error).__name__}: {error}")
