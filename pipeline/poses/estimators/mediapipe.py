"""MediaPipe's pose landmarker models, with JOLO's own search and tracking."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pipeline.errors import JoloError
from pipeline.poses.estimators import MAX_ESTIMATED_PERSONS, FrameEstimator
from pipeline.poses.layouts import LAYOUTS
from pipeline.poses.sequence import PoseSequence, create_pose_sequence
from pipeline.utils.digests import hash_file
from pipeline.utils.files import get_cache_directory

if TYPE_CHECKING:
    from pipeline.poses.estimators.blazepose import BlazePose, Landmarks
    from pipeline.video.frame import Frame, VideoDecoder

MODEL_URL = (
    "https://storage.googleapis.com/mediapipe-models/pose_landmarker/"
    "pose_landmarker_full/float16/1/pose_landmarker_full.task"
)
MODEL_SHA256 = "5134a3aad27a58b93da0088d431f366da362b44e3ccfbe3462b3827a839011b1"
# A shorter video is a clip of one action, so it shows a person. A longer one may have empty parts.
_MAX_TRIMMED_SECONDS = 10
_ALGORITHM_VERSION = 5  # increment it with any change to the poses, to invalidate stored ones


def fetch_bundle() -> Path:
    """Return the model at JOLO_POSE_MODEL if it is set, else the cached MODEL_URL download."""
    if not all(map(find_spec, ("ai_edge_litert", "pooch"))):
        raise JoloError(
            "LiteRT is needed to estimate poses for videos without pose files. "
            "Install the `pose` extra, or provide pose files"
        )
    if location := os.environ.get("JOLO_POSE_MODEL"):
        paths = [Path(location)] if os.path.isfile(location) else Path(location).glob("*.task")
        if path := min(paths, default=None):
            return path
        raise JoloError(
            f"JOLO_POSE_MODEL={location}: expected a .task file or a directory containing one"
        )
    import pooch

    try:
        file_name = MODEL_URL.rpartition("/")[2]
        return Path(pooch.retrieve(MODEL_URL, MODEL_SHA256, file_name, get_cache_directory()))
    except (OSError, ValueError) as error:
        raise JoloError(
            f"cannot download the pose model ({error}). Download {MODEL_URL} manually "
            "and set JOLO_POSE_MODEL to its path"
        ) from error


def _convert_landmarks(persons: list["Landmarks"]) -> list[np.ndarray]:
    return [np.column_stack([p.points.real, p.points.imag, p.visibility]) for p in persons]


class MediaPipeEstimator:
    layout = LAYOUTS["mediapipe33"]

    @cached_property
    def identity(self) -> str:
        return f"mediapipe-{_ALGORITHM_VERSION}-{hash_file(fetch_bundle()):016x}"

    @cached_property
    def _networks(self) -> "BlazePose":
        from pipeline.poses.estimators.blazepose import BlazePose

        return BlazePose(fetch_bundle())

    def estimate_poses(self, video: "VideoDecoder") -> PoseSequence:
        from pipeline.poses.estimators.region_tracker import RegionTracker, equalize_contrast

        def track_persons(load_image: Callable[["Frame"], np.ndarray]) -> list[list["Landmarks"]]:
            tracker = RegionTracker(self._networks, video.size, MAX_ESTIMATED_PERSONS, is_trimmed)
            frames = zip(video.read_frames(), video.timestamps, strict=True)
            return [tracker.add_frame(partial(load_image, frame), time) for frame, time in frames]

        is_trimmed = video.timestamps[-1] <= _MAX_TRIMMED_SECONDS
        frame_landmarks = track_persons(lambda frame: frame.to_rgb_array())
        if is_trimmed and not any(frame_landmarks):
            frame_landmarks = track_persons(lambda frame: equalize_contrast(frame.to_rgb_array()))
        frame_poses = list(map(_convert_landmarks, frame_landmarks))
        return create_pose_sequence(video.path, self.layout, frame_poses, video.size)

    def start_session(self, size: tuple[int, int], max_person_count: int) -> FrameEstimator:
        from pipeline.poses.estimators.blazepose import BlazePose
        from pipeline.poses.estimators.region_tracker import RegionTracker
        from pipeline.utils.process_pool import count_usable_cores

        # Unlike an extraction worker, a live session does not share the cores with others.
        networks = BlazePose(fetch_bundle(), thread_count=min(count_usable_cores(), 2))
        tracker = RegionTracker(networks, size, max_person_count, False, is_live=True)
        return lambda frame, time: _convert_landmarks(tracker.add_frame(frame.to_rgb_array, time))
