"""Extraction on a Ray cluster. Nodes read the sources, and only the driver writes shards."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from itertools import batched, chain, islice
from typing import Any

from pipeline.config import FeatureConfig
from pipeline.errors import JoloError
from pipeline.extraction.local_executor import (
    ExecutionOptions,
    JobResult,
    LocalExecutor,
    start_local_executor,
)
from pipeline.extraction.plan import Job

_JOBS_PER_WORKER = 16  # in one Ray task
_MAX_WORKERS = 16  # in one Ray task
_MAX_RETRIES = 8  # of a task whose node died

_exit_stack = ExitStack()  # keeps executors open for the lifetime of the Ray worker process


@cache
def _get_executor(settings: FeatureConfig, options: ExecutionOptions) -> LocalExecutor:
    return _exit_stack.enter_context(start_local_executor(settings, options, _MAX_WORKERS))


def _run_batch(
    settings: FeatureConfig, options: ExecutionOptions, jobs: list[Job]
) -> list[JobResult]:
    return list(chain.from_iterable(_get_executor(settings, options).run(jobs)))


class RayExecutor:
    def __init__(self, ray: Any, settings: FeatureConfig, options: ExecutionOptions) -> None:
        nodes = [n["Resources"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
        gpu_nodes = [node for node in nodes if node.get("GPU") and options.device != "cpu"]
        if not nodes or (options.device == "cuda" and not gpu_nodes):
            raise JoloError(f"the Ray cluster has no node for --device {options.device}")
        core_counts = [n["CPU"] // n["GPU"] for n in gpu_nodes] or [n["CPU"] for n in nodes]
        max_worker_count = min(options.worker_count or _MAX_WORKERS, _MAX_WORKERS)
        worker_count = max(1, int(min(*core_counts, max_worker_count)))
        self._ray, self._batch_size = ray, worker_count * _JOBS_PER_WORKER
        self._max_task_count = 2 * max(1, int(sum(node["CPU"] for node in nodes)) // worker_count)
        self._arguments = (settings, replace(options, worker_count=worker_count))
        resources = {"num_cpus": worker_count, "num_gpus": int(bool(gpu_nodes))}
        self._task = ray.remote(**resources, max_retries=_MAX_RETRIES, max_calls=0)(_run_batch)
        node_count = len(gpu_nodes or nodes)
        self.description = f"{node_count} Ray node(s), {worker_count} worker(s) per task"

    def run(self, jobs: Sequence[Job]) -> Iterator[list[JobResult]]:
        batches = map(list, batched(jobs, self._batch_size))
        running: list[Any] = []
        while True:
            for batch in islice(batches, self._max_task_count - len(running)):
                running.append(self._task.remote(*self._arguments, batch))
            if not running:
                return
            completed, running = self._ray.wait(running, timeout=1)
            try:
                yield list(chain.from_iterable(self._ray.get(completed)))
            except self._ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1]
                raise JoloError(f"a Ray task failed: {cause}. Run again to resume") from error


@contextmanager
def start_ray_executor(
    address: str, settings: FeatureConfig, options: ExecutionOptions
) -> Iterator[RayExecutor]:
    try:
        import ray
    except ImportError as error:
        raise JoloError("--ray needs Ray; install the `ray` extra") from error
    try:
        ray.init(address, logging_level="ERROR", log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise JoloError(f"cannot reach a Ray cluster at {address}: {error}") from error
    try:
        yield RayExecutor(ray, settings, options)
    finally:
        ray.shutdown()
