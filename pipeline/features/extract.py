"""Feature computation for one video, shared by extraction and inference."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Protocol

import numpy as np

from pipeline.config import MODALITIES, SKELETON, FeatureConfig
from pipeline.datasets.types import ClipRange
from pipeline.errors import JoloError, NoPersonError
from pipeline.features.alignment import PoseAlignedVideo, get_frame_slice
from pipeline.features.patch_geometry import ClipKeypoints, FrameSelection
from pipeline.features.source_reader import SourceReader
from pipeline.features.types import Features
from pipeline.flow.batch import FlowSolver
from pipeline.video.frame import Frame, VideoDecoder


class FeatureExtractor(Protocol):
    """Computes one modality of one clip without storing its frames. See `config.MODALITIES`."""

    def __init__(self, keypoints: ClipKeypoints, settings: FeatureConfig, solver: FlowSolver): ...

    def add_frame(self, index: int, frame: Frame) -> None:
        """Called with each frame in order. `index` counts from the clip's first frame."""

    def compute_features(self) -> np.ndarray: ...


@dataclass(frozen=True)
class FeatureRequest:
    time_range: ClipRange
    modalities: tuple[str, ...]
    selection: FrameSelection | None = None


def _is_failed_by(modality: str, error: JoloError) -> bool:
    needs_person = modality == SKELETON or MODALITIES[modality].needs_person
    return needs_person or not isinstance(error, NoPersonError)


def extract_features(
    source_reader: SourceReader, requests: Sequence[FeatureRequest], solver: FlowSolver
) -> Iterator[Features]:
    """Yield the features of `requests`, which must be sorted by start, decoding each video once."""
    groups: dict[int, tuple[VideoDecoder, PoseAlignedVideo | None, list[str]]] = {}
    open_errors: dict[str, JoloError] = {}
    for modality in MODALITIES:
        if any(modality in request.modalities for request in requests):
            try:
                video, aligned_video = _open_video(source_reader, modality)
                groups.setdefault(id(video), (video, aligned_video, []))[2].append(modality)
            except JoloError as error:
                open_errors[modality] = error
    settings = source_reader.settings
    iterators = [
        _extract_video_features(*group, requests, settings, solver) for group in groups.values()
    ]

    for request, *results in zip(requests, *iterators, strict=True):
        errors = {name: error for name, error in open_errors.items() if name in request.modalities}
        features = Features(errors=errors)
        for result in results:
            features.arrays |= result.arrays
            features.errors |= result.errors
        if SKELETON in request.modalities:
            try:
                skeleton = source_reader.get_skeleton(request.time_range)
                features.arrays[SKELETON] = skeleton.joints
                features.frame_size = skeleton.frame_size
            except JoloError as error:
                features.fail(
                    [name for name in request.modalities if _is_failed_by(name, error)], error
                )
        yield features


def _open_video(
    source_reader: SourceReader, modality: str
) -> tuple[VideoDecoder, PoseAlignedVideo | None]:
    """The aligned video is None if the pose file has no person and `modality` needs none."""
    try:
        aligned_video = source_reader.get_aligned_video(modality)
    except JoloError as error:
        if _is_failed_by(modality, error):
            raise
        return source_reader.video, None
    return aligned_video.video, aligned_video


def _get_clip_keypoints(
    video: VideoDecoder, aligned_video: PoseAlignedVideo | None, time_range: ClipRange
) -> tuple[slice, ClipKeypoints, NoPersonError | None]:
    """If the range has no person, return keypoints of zero persons, and the error."""
    try:
        if aligned_video is None:
            raise NoPersonError("no person detected in any frame")
        return *aligned_video.get_clip_keypoints(time_range), None
    except NoPersonError as error:
        frames = get_frame_slice(time_range, video.timestamps)
        timestamps = video.timestamps[frames]
        return (
            frames,
            ClipKeypoints(timestamps, np.empty((len(timestamps), 0, 0, 2)), (), None),
            error,
        )


@dataclass
class _ActiveRequest:
    """A request whose extractors are receiving frames."""

    frames: range
    extractors: dict[str, FeatureExtractor]
    errors: dict[str, JoloError]

    def finish(self) -> Features:
        arrays = {name: extractor.compute_features() for name, extractor in self.extractors.items()}
        return Features(arrays, self.errors)

    def fail(self, error: JoloError) -> Features:
        return Features(errors=dict.fromkeys(self.extractors, error) | self.errors)


def _activate_request(
    video: VideoDecoder,
    aligned_video: PoseAlignedVideo | None,
    modalities: list[str],
    request: FeatureRequest,
    settings: FeatureConfig,
    solver: FlowSolver,
) -> _ActiveRequest:
    entry = _ActiveRequest(range(0), {}, {})
    clip_keypoints = None
    for modality in (name for name in modalities if name in request.modalities):
        try:
            if clip_keypoints is None:
                frames, clip_keypoints, no_person_error = _get_clip_keypoints(
                    video, aligned_video, request.time_range
                )
                clip_keypoints = replace(clip_keypoints, selection=request.selection)
            if no_person_error and MODALITIES[modality].needs_person:
                raise no_person_error
            extractor_class = resolve_name(f"{__package__}.{MODALITIES[modality].extractor}")
            entry.extractors[modality] = extractor_class(clip_keypoints, settings, solver)
            entry.frames = range(frames.start, frames.stop)
        except JoloError as error:
            entry.errors[modality] = error
    return entry


def _extract_video_features(
    video: VideoDecoder,
    aligned_video: PoseAlignedVideo | None,
    modalities: list[str],
    requests: Sequence[FeatureRequest],
    settings: FeatureConfig,
    solver: FlowSolver,
) -> Iterator[Features]:
    """Activate each request at its first frame, so memory use is independent of video length."""
    pending = (
        _activate_request(video, aligned_video, modalities, request, settings, solver)
        for request in requests
    )
    active: deque[_ActiveRequest] = deque()
    next_request = next(pending, None)
    try:
        for index, frame in enumerate(video.read_frames()):
            # A request finishes one frame late, so that a request that ends at the last frame
            # finishes only after the decoder has validated the frame count.
            while active and active[0].frames.stop <= index:
                yield active.popleft().finish()
            while next_request is not None and next_request.frames.start <= index:
                active.append(next_request)
                next_request = next(pending, None)
            if not active and next_request is None:
                return
            for entry in active:
                if index in entry.frames:
                    for extractor in entry.extractors.values():
                        extractor.add_frame(index - entry.frames.start, frame)
    except JoloError as error:
        for entry in (*active, *filter(None, [next_request])):
            yield entry.fail(error)
        yield from (entry.fail(error) for entry in pending)
    else:
        yield from (entry.finish() for entry in active)
