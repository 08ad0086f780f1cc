"""The pose estimator protocol and registry."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol

from pipeline.errors import JoloError

if TYPE_CHECKING:
    import numpy as np

    from pipeline.poses.layouts import Layout
    from pipeline.poses.sequence import PoseSequence
    from pipeline.video.frame import Frame, VideoDecoder

# Name -> class, imported on first use. Estimators that need torch are in `models`.
ESTIMATORS = {
    "mediapipe": "pipeline.poses.estimators.mediapipe:MediaPipeEstimator",
    "vitpose": "models.estimators.vitpose:VitPoseEstimator",
}
DEFAULT_ESTIMATOR = "mediapipe"
MAX_ESTIMATED_PERSONS = 10  # per frame

# Maps a frame and its timestamp to (joints, xy and score) poses.
type FrameEstimator = Callable[[Frame, float], list[np.ndarray]]


class PoseEstimator(Protocol):
    """Construction is cheap. The weights are downloaded and loaded on first use."""

    layout: Layout

    @property
    def identity(self) -> str:
        """`NAME-...`, which changes with the algorithm and the weights. It downloads them."""

    def estimate_poses(self, video: VideoDecoder) -> PoseSequence:
        """Return untracked poses for every frame."""

    def start_session(self, size: tuple[int, int], max_person_count: int) -> FrameEstimator:
        """Return an estimator for successive frames of `size`, which cannot look ahead."""


@cache
def get_estimator(name: str) -> PoseEstimator:
    """Return this process's instance of the estimator."""
    if name not in ESTIMATORS:
        raise JoloError(f"unknown pose estimator {name!r}; expected one of {', '.join(ESTIMATORS)}")
    return resolve_name(ESTIMATORS[name])()
