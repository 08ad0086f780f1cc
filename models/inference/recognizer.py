"""Inference on new videos with a trained run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from models.inference.clip_classifier import ClipClassifier, Prediction
from models.inference.sources import PathLike, extract_clip_features, open_files, open_sources
from models.inference.timeline import (
    Segment,
    merge_windows,
    plan_windows,
)
from models.inference.window_labeler import WindowLabeler
from pipeline.config import SKELETON, FeatureConfig
from pipeline.datasets.types import ClipSources
from pipeline.errors import JoloError
from pipeline.features.array_source import (
    create_array_reader,
    create_frame,
    create_poses,
    create_video,
)
from pipeline.features.source_reader import SourceReader
from pipeline.features.types import Features
from pipeline.poses.estimators import get_estimator
from pipeline.poses.layout_file import find_layout
from pipeline.poses.layouts import Layout
from pipeline.poses.track_selection import TrackedPoses
from pipeline.shards.format import decode_stored_array

VideoInput = PathLike | SourceReader | np.ndarray | Sequence[np.ndarray] | None
PoseInput = PathLike | np.ndarray | Sequence[Any] | None


class Recognizer:
    """Loads a run once, then classifies videos with the feature code that wrote its shards."""

    def __init__(
        self, run: PathLike | ClipClassifier, *, streams: Sequence[str] = (), device: str = "auto"
    ) -> None:
        """`run` is a run directory, a `.jolo` file or a loaded run, which needs no other option."""
        self.classifier = (
            run if isinstance(run, ClipClassifier) else ClipClassifier(run, streams, device)
        )

    @property
    def classes(self) -> tuple[str, ...]:
        return self.classifier.classes

    @property
    def settings(self) -> FeatureConfig:
        """The run's feature settings, for poses in the pixels of their frames."""
        return replace(self.classifier.settings, pose_size=None)

    def open_arrays(
        self, frames: Any = None, poses: Any = None, *, fps: float = 30, layout: str | None = None
    ) -> SourceReader:
        """Open (frames, height, width, rgb) images and (frames, persons, joints, 2 or 3) poses.

        Missing poses are estimated. Without frames, only the skeleton streams score the poses.
        """
        settings, video = replace(self.settings, fps=fps), None
        if not 0 < fps < math.inf or (frames is None and poses is None):
            raise JoloError(f"expected frames or poses, and a positive fps; got fps={fps}")
        if frames is not None:
            pairs = list(map(create_frame, frames))
            if len(sizes := {size for _, size in pairs}) != 1:
                raise JoloError(f"expected frames of one size, got {sorted(sizes)}")
            video = create_video(
                [frame for frame, _ in pairs], sizes.pop(), np.arange(len(pairs)) / fps
            )
        if poses is None and video:
            sequence = get_estimator(settings.estimator).estimate_poses(video)
        else:
            size = video.size if video else None
            sequence = create_poses(
                poses, find_layout(layout or settings.layout), size, settings.dimensions
            )
        return create_array_reader(video, TrackedPoses.from_poses(sequence), settings)

    def open(
        self,
        video: PathLike,
        poses: PathLike | None = None,
        *,
        layout: str | None = None,
        pose_size: tuple[int, int] | None = None,
        depth: PathLike | None = None,
        anchors: PathLike | None = None,
    ) -> SourceReader:
        """Open `video` with `poses`, else with a sidecar pose file, else with estimated poses.

        `video` may be a pose file, which only the skeleton streams then score. `layout` and
        `pose_size` describe the poses. `depth` and `anchors` are for runs trained on NTU's depth
        or with `--poses` on NTU.
        """
        return open_files(self.classifier.settings, video, poses, layout, pose_size, depth, anchors)

    def open_sources(
        self, sources: ClipSources, layout: str | Layout | None, pose_size: tuple[int, int] | None
    ) -> SourceReader:
        return open_sources(self.classifier.settings, sources, layout, pose_size)

    def predict(
        self, video: VideoInput, poses: PoseInput = None, *, top: int | None = 5
    ) -> list[Prediction]:
        """Return the `top` classes of the entire video, by descending probability."""
        if top is not None and top < 1:
            raise JoloError(f"top is {top}; expected at least 1, or None for all classes")
        return self.classifier.rank_classes(self._extract_stored_arrays(video, poses), top)

    def inputs(self, video: VideoInput, poses: PoseInput = None) -> dict[str, np.ndarray]:
        """Return each stream's network input for the entire video, without the batch axis."""
        return self.classifier.prepare_inputs(self._extract_stored_arrays(video, poses))

    def extract_features(self, video: VideoInput, poses: PoseInput = None) -> dict[str, np.ndarray]:
        """Return the entire video's arrays by the input names of an exported `.onnx` graph."""
        features = self._extract_stored_arrays(video, poses)
        for error in features.errors.values():
            raise error
        arrays = {"frame_size": np.array(features.frame_size, np.float32)}
        for modality, stored in features.arrays.items():
            array = decode_stored_array(modality, stored)
            array = array if modality in ("frames", "rgb") else array.astype(np.float32)
            arrays["keypoints" if modality == SKELETON else modality] = array
        if "rgb" in arrays:
            arrays["rgb"] = self.classifier.prepare_inputs(features)["rgb"]
        return arrays

    def _extract_stored_arrays(self, video: VideoInput, poses: PoseInput) -> Features:
        reader, classifier = self._get_reader(video, poses), self.classifier
        return extract_clip_features(reader, classifier.modalities, classifier.solver)

    def timeline(
        self,
        video: VideoInput,
        poses: PoseInput = None,
        *,
        window: float,
        stride: float | None = None,
        threshold: float = 0.5,
        per_person: bool = False,
        smooth: bool = True,
    ) -> list[Segment]:
        """Classify windows of `window` seconds, `stride` apart, and merge equal labels.

        A segment needs a person, and starts at a score of at least `threshold`. With `smooth`, it
        continues through low-confidence windows.
        """
        reader, stride = self._get_reader(video, poses), stride or window / 2
        windows = plan_windows(reader, window, stride, per_person)
        labeler = WindowLabeler(self.classifier, window, stride, threshold, smooth)
        return merge_windows(labeler.label_windows(reader, windows))

    def _get_reader(self, video: VideoInput, poses: PoseInput) -> SourceReader:
        if isinstance(video, SourceReader):
            return video
        if isinstance(video, str | Path) and isinstance(poses, str | Path | None):
            return self.open(video, poses)
        if isinstance(video, str | Path) or isinstance(poses, str | Path):
            raise JoloError("expected the video and its poses both as paths or both as arrays")
        return self.open_arrays(video, poses)
