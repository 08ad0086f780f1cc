"""Extraction on one machine: CPU workers and NVDEC workers take jobs from one queue."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pipeline.config import COLOR_MODALITIES, SKELETON, FeatureConfig
from pipeline.errors import JoloError
from pipeline.extraction.nvdec_client import NvdecClient, create_nvdec_clients
from pipeline.extraction.plan import Job
from pipeline.extraction.workers import CpuWorker, create_gpu_solver
from pipeline.flow.devices import select_devices
from pipeline.utils.interrupts import defer_interrupts
from pipeline.utils.object_server import start_server
from pipeline.utils.process_pool import (
    DEFAULT_TIMEOUT_SECONDS,
    WorkerPool,
    count_usable_cores,
    wait_for_any,
)

JobResult = tuple[Job, Any, str]  # the job, its TaskResults or a JoloError, and `made_by`
_CPU_WORKER_NICENESS = 5  # an NVDEC thread that waits for a core leaves its decoder idle


@dataclass(frozen=True)
class ExecutionOptions:
    """Options that control how features are computed. FeatureConfig defines the features."""

    device: str = "auto"
    reader: str = "av"
    worker_count: int | None = None  # None: one per core
    nvdec_fraction: float = 0  # the fraction of videos that NVDEC workers may take
    timeout_seconds: int = DEFAULT_TIMEOUT_SECONDS


@dataclass(frozen=True)
class LocalExecutor:
    pool: WorkerPool
    nvdec_clients: Sequence[NvdecClient]
    nvdec_fraction: float
    reader: str
    flow_provenance: str  # as in "flow=fused device=cuda"
    description: str

    def run(self, jobs: Iterable[Job]) -> Iterator[list[JobResult]]:
        """Yield the completed jobs, possibly none, at least once a second."""
        queue = deque(enumerate(jobs))
        cpu_queue: deque[tuple[int, Job]] = deque()  # ineligible for NVDEC, and its fallback
        running: dict[Future[Any], tuple[int, Job, NvdecClient | None]] = {}
        cpu_job_count = 0
        while queue or cpu_queue or running:
            with defer_interrupts():
                for client in self.nvdec_clients:
                    while queue and client.has_capacity():
                        index, job = queue.popleft()
                        if self._is_for_nvdec(index, job):
                            running[client.submit(job)] = index, job, client
                        else:
                            cpu_queue.append((index, job))
                while (cpu_queue or queue) and cpu_job_count < self.pool.capacity:
                    index, job = (cpu_queue or queue).popleft()
                    running[self.pool.submit((index, job))] = index, job, None
                    cpu_job_count += 1

                completed = []
                for future in wait_for_any(running):
                    index, job, source = running.pop(future)
                    result = (source or self.pool).get_result(future)
                    cpu_job_count -= source is None
                    if result is None:  # fall back from NVDEC to the CPU
                        cpu_queue.append((index, job))
                        continue
                    if isinstance(result, JoloError) and (retry_job := _build_skeleton_job(job)):
                        cpu_queue.append((index, retry_job))
                    reader = self.reader + ("+nvdec" if source else "")
                    completed.append((job, result, f"reader={reader} {self.flow_provenance}"))
            yield completed

    def _is_for_nvdec(self, index: int, job: Job) -> bool:
        is_selected = int((index + 1) * self.nvdec_fraction) > int(index * self.nvdec_fraction)
        return is_selected and _decodes_video(job)


def _decodes_video(job: Job) -> bool:
    """Whether `job` decodes color video and needs no pose estimation, which runs on the CPU."""
    sources = job[0].clip.sources
    modalities = {modality for task in job for modality in task.modalities}
    return bool(sources.video and not sources.estimate_poses and modalities & set(COLOR_MODALITIES))


def _build_skeleton_job(job: Job) -> Job:
    """The skeleton-only retry of a job whose video crashed or hung its worker. May be empty."""
    sources = job[0].clip.sources
    if sources.estimate_poses or not (sources.video or sources.depth):
        return []
    return [
        replace(
            task,
            clip=replace(task.clip, sources=replace(sources, video=None, depth=None)),
            modalities=(SKELETON,),
            fingerprints=task.fingerprints[:1],
        )
        for task in job
        if task.modalities[0] == SKELETON
        and not (task.clip.time_range.start or task.clip.time_range.end)
    ]


@contextmanager
def start_local_executor(
    settings: FeatureConfig, options: ExecutionOptions, job_count: int
) -> Iterator[LocalExecutor]:
    devices = select_devices(options.device, settings.flow)
    if options.nvdec_fraction and not devices.gpu_count:
        raise JoloError(f"--nvdec needs a GPU, but this run uses {devices.description}")
    if options.nvdec_fraction and settings.flow != "fused" and options.reader == "av":
        raise JoloError(f"--nvdec with --reader av needs --flow fused, not {settings.flow}")
    worker_count = min(options.worker_count or count_usable_cores(), job_count)
    with ExitStack() as stack:
        clients = []
        if options.nvdec_fraction:  # they start in the background
            arguments = (devices.gpu_count, settings, options.reader, options.timeout_seconds)
            clients = [stack.enter_context(client) for client in create_nvdec_clients(*arguments)]
        solvers = tuple(
            stack.enter_context(start_server(create_gpu_solver, settings, gpu))
            for gpu in range(devices.gpu_count)
        )
        worker = CpuWorker(settings, options.reader, solvers)
        niceness = _CPU_WORKER_NICENESS if clients else 0
        pool = WorkerPool(worker, worker_count, options.timeout_seconds, niceness)
        yield LocalExecutor(
            stack.enter_context(pool),
            clients,
            options.nvdec_fraction,
            options.reader,
            f"flow={settings.flow} device={'cuda' if solvers else 'cpu'}",
            f"{worker_count} worker(s){' and NVDEC' * bool(clients)}, "
            f"flow on {devices.description}",
        )
