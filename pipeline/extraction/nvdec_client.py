"""The executor's client for an NVDEC worker process."""

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self

from tqdm import tqdm

from pipeline.config import FeatureConfig
from pipeline.extraction.plan import Job
from pipeline.extraction.workers import NvdecBackend, NvdecWorker
from pipeline.utils.object_server import start_server

# An H100 has seven decoders, and each needs several videos in flight. The GIL of a single process
# cannot saturate them.
PROCESSES_PER_GPU = 3
THREADS_PER_PROCESS = 7


class NvdecClient:
    """Starts a worker in the background, and disables it after its first unexpected failure."""

    def __init__(
        self,
        backend: NvdecBackend,
        thread_count: int,
        settings: FeatureConfig,
        reader: str,
        timeout_seconds: int,
    ) -> None:
        self._gpu, self._capacity = backend.gpu, thread_count + 2
        self._job_count, self._is_disabled = 0, False
        self._threads, self._exit_stack = ThreadPoolExecutor(thread_count), ExitStack()
        server = start_server(NvdecWorker, settings, reader, timeout_seconds, backend)
        self._worker = self._threads.submit(self._exit_stack.enter_context, server)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if not self._worker.cancelled():
            self._worker.exception()  # blocks until startup completes
        self._exit_stack.close()  # terminates the process, which aborts pending calls

    def has_capacity(self) -> bool:
        if self._worker.done() and (error := self._worker.exception()):
            self._disable(error)
        return self._worker.done() and not self._is_disabled and self._job_count < self._capacity

    def submit(self, job: Job) -> Future[Any]:
        self._job_count += 1
        return self._threads.submit(self._worker.result().extract_job, job)

    def get_result(self, future: Future[Any]) -> Any:
        """Return a completed job's features, or None if it must be retried on a CPU worker."""
        self._job_count -= 1
        if error := future.exception():
            self._disable(error)
        return None if error else future.result()

    def _disable(self, error: BaseException) -> None:
        if not self._is_disabled:
            self._is_disabled = True
            has_exited = isinstance(error, EOFError | ConnectionError | FileNotFoundError)
            # A startup error arrives as a traceback, whose last line is the exception message.
            last_line = str(error).strip("-\n").rpartition("\n")[2]
            cause = "its process crashed or hung" if has_exited else last_line
            tqdm.write(f"An NVDEC worker on GPU {self._gpu} is disabled: {cause}", sys.stderr)


def create_nvdec_clients(
    gpu_count: int, settings: FeatureConfig, reader: str, timeout_seconds: int
) -> list[NvdecClient]:
    thread_count = THREADS_PER_PROCESS if reader == "av" else 1  # decord redirects standard error
    return [
        NvdecClient(NvdecBackend(gpu), thread_count, settings, reader, timeout_seconds)
        for _ in range(PROCESSES_PER_GPU)
        for gpu in range(gpu_count)
    ]
