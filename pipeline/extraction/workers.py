"""Code that runs in worker processes. Numba and the decoders are imported only there."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.config import SKELETON, FeatureConfig
from pipeline.errors import JoloError
from pipeline.extraction.fingerprints import (
    compute_content_digest,
    get_estimator_identity,
    skeleton_uses_video,
)
from pipeline.extraction.plan import Job, TaskResult
from pipeline.shards.format import Recording
from pipeline.utils.digests import hash_bytes, try_hash_file
from pipeline.utils.watchdog import enforce_timeout

if TYPE_CHECKING:
    from pipeline.flow.batch import FlowSolver
    from pipeline.video.nvdec import NvdecReader


def _extract_job(
    job: Job,
    settings: FeatureConfig,
    solver: FlowSolver,
    reader: str,
    nvdec: NvdecReader | None = None,
) -> list[TaskResult]:
    from pipeline.features.extract import FeatureRequest, extract_features
    from pipeline.features.source_reader import DecoderOptions, SourceReader
    from pipeline.features.types import Features

    sources = job[0].clip.sources
    # Hashed before they are read, so that a file that changes meanwhile is extracted again later.
    digests = [
        {name: compute_content_digest(task.clip, name, settings) for name in task.modalities}
        for task in job
    ]
    source_reader = SourceReader(sources, settings, DecoderOptions(reader, nvdec))
    requests, all_features = {}, [Features() for _ in job]
    for index, task in enumerate(job):
        try:
            time_range = source_reader.resolve_person(task.clip.time_range)
            requests[index] = FeatureRequest(time_range, task.modalities)
        except JoloError as error:
            all_features[index].fail(task.modalities, error)
    extracted = extract_features(source_reader, list(requests.values()), solver)
    for index, features in zip(requests, extracted, strict=True):
        all_features[index] = features
    pose_digest = 0
    if any(SKELETON in features.arrays for features in all_features):
        pose_digest = hash_bytes(source_reader.tracked_poses.poses.positions.tobytes())
    estimator, results = get_estimator_identity(sources, settings), []
    for task, content_digests, features in zip(job, digests, all_features, strict=True):
        time_range, video_digest = task.clip.time_range, 0
        if sources.video and skeleton_uses_video(task.clip, settings):
            video_digest = try_hash_file(sources.video) or 0
        recording = Recording(video_digest, pose_digest, time_range.start, time_range.end or 0)
        arrays, errors, frame_size = features.arrays, features.errors, features.frame_size
        results.append(
            TaskResult(arrays, errors, content_digests, frame_size, recording, estimator)
        )
    return results


@dataclass(frozen=True)
class CpuWorker:
    settings: FeatureConfig
    reader: str
    gpu_solvers: tuple[FlowSolver, ...]  # a proxy for each GPU

    def __call__(self, indexed_job: tuple[int, Job]) -> list[TaskResult]:
        from pipeline.flow.solvers import build_solver

        index, job = indexed_job
        if self.gpu_solvers:
            solver = self.gpu_solvers[index % len(self.gpu_solvers)]
        else:
            solver = build_solver(self.settings.flow, self.settings.solver, None)
        return _extract_job(job, self.settings, solver, self.reader)


def create_gpu_solver(settings: FeatureConfig, gpu: int) -> FlowSolver:
    from pipeline.flow.solvers import build_solver
    from pipeline.utils.cuda import CudaDevice

    if settings.flow == "fused":  # the OpenCV backend does not need CuPy
        CudaDevice(gpu).use_blocking_sync()
    return build_solver(settings.flow, settings.solver, gpu)


class NvdecWorker:
    """Decodes, crops and solves on one GPU. Several threads call it, with thread-local decoders."""

    def __init__(
        self, settings: FeatureConfig, reader: str, timeout_seconds: int, backend: NvdecBackend
    ) -> None:
        self._settings, self._reader, self._timeout_seconds = settings, reader, timeout_seconds
        with enforce_timeout(timeout_seconds):
            self._solver, self._create_nvdec_reader = backend.load(settings)
        self._thread_state, self._verification_lock = threading.local(), threading.Lock()
        self._verified_codecs: set[str] = set()

    def extract_job(self, job: Job) -> list[TaskResult] | None:
        """Return None to retry `job` on a CPU worker, which determines whether its clips fail."""
        if not hasattr(self._thread_state, "nvdec"):
            self._thread_state.nvdec = self._create_nvdec_reader()
        nvdec = self._thread_state.nvdec
        try:
            self._verify_codec(Path(job[0].clip.sources.video or ""), nvdec)
            with enforce_timeout(self._timeout_seconds):
                results = _extract_job(job, self._settings, self._solver, self._reader, nvdec)
        except JoloError:
            return None
        return None if any(result.errors for result in results) else results

    def _verify_codec(self, path: Path, nvdec: NvdecReader) -> None:
        """Compare this process's first video of each codec with the CPU decoder's frames."""
        from pipeline.video.nvdec import verify_frames
        from pipeline.video.probe import open_video_stream

        with enforce_timeout(self._timeout_seconds), open_video_stream(path) as stream:
            codec = stream.codec_context.name
        if codec not in self._verified_codecs:
            with self._verification_lock, enforce_timeout(self._timeout_seconds):
                if codec not in self._verified_codecs:
                    verify_frames(path, self._reader, nvdec)
                    self._verified_codecs.add(codec)


@dataclass(frozen=True)
class NvdecBackend:
    """The GPU of an NVDEC worker. Tests substitute a software decoder and host-built kernels."""

    gpu: int

    def load(self, settings: FeatureConfig) -> tuple[FlowSolver, Callable[[], NvdecReader]]:
        """Return the flow solver and a factory for per-thread readers."""
        from pipeline.utils.cuda import CudaDevice
        from pipeline.video.nvdec import NvdecReader, require_nvdec_library

        require_nvdec_library()
        return create_gpu_solver(settings, self.gpu), partial(NvdecReader, CudaDevice(self.gpu))
