"""Recognition one frame at a time, for live video."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from models.inference.recognizer import Recognizer
from models.inference.timeline import (
    Segment,
    SegmentMerger,
    compute_box,
    list_track_windows,
    require_valid_window,
)
from models.inference.window_labeler import WindowLabeler
from pipeline.datasets.types import ClipRange
from pipeline.errors import JoloError
from pipeline.features.array_source import (
    create_array_reader,
    create_frame,
    create_poses,
    create_video,
)
from pipeline.poses.estimators import MAX_ESTIMATED_PERSONS, FrameEstimator, get_estimator
from pipeline.poses.layout_file import find_layout
from pipeline.poses.layouts import Layout
from pipeline.poses.sequence import PoseSequence
from pipeline.poses.track_matching import Box
from pipeline.poses.track_selection import TrackedPoses
from pipeline.poses.tracking import PoseTracker
from pipeline.video.frame import Frame

_TOLERANCE_SECONDS = 0.001
_NO_LABEL = (None, 0.0)
# Every second frame at 30 fps, which is the rate of the flow patches, and every frame up to 20 fps.
_MIN_ESTIMATION_INTERVAL_SECONDS = 0.045
_SPARSE_FRAME_COUNT = 10  # consecutive frames that are over a window apart, for a warning


@dataclass(frozen=True)
class LabelChange:
    time: float  # the end of the window
    person: int  # the track id
    label: str | None  # None below the threshold, and after the person has left
    score: float
    box: Box | None  # of the person's joints in the window; None after the person has left


@dataclass(frozen=True)
class Track:
    track_id: int
    box: Box
    keypoints: np.ndarray  # (joints, xy and score) in the run's layout, NaN where missing
    label: str | None  # None before its first window ends, and below the threshold
    score: float


class _BufferedFrame(NamedTuple):
    timestamp: float
    frame: Frame
    joints: np.ndarray  # (max_persons, joints, xy and score)
    track_ids: np.ndarray  # (max_persons,)


class OnlineRecognizer:
    """Labels each person's last `window` seconds every `stride` seconds. It keeps one window."""

    def __init__(
        self,
        run: str | Path,
        *,
        window: float = 2,
        stride: float | None = None,
        threshold: float = 0.5,
        smooth: bool = True,
        max_persons: int = MAX_ESTIMATED_PERSONS,
        layout: str | None = None,
        streams: Sequence[str] = (),
        on_segment: Callable[[Segment], object] = lambda segment: None,
        on_label: Callable[[LabelChange], object] = lambda change: None,
        device: str = "auto",
    ) -> None:
        """`layout` is that of supplied poses.

        `on_segment` is called when an action ends, and `on_label` when a person's label changes.
        """
        self._window, self._stride = window, stride or window / 2
        require_valid_window(self._window, self._stride)
        recognizer = Recognizer(run, streams=streams, device=device)
        settings = self._settings = recognizer.settings
        if settings.dimensions == 3 or settings.anchor_poses:
            raise JoloError(f"{run}: was trained on 3D skeletons; expected 2D ones for live video")
        self._labeler = WindowLabeler(
            recognizer.classifier, window, self._stride, threshold, smooth
        )
        self._supplied_layout = find_layout(layout or settings.layout)
        self._max_persons, self._on_segment, self._on_label = max_persons, on_segment, on_label
        self._tracker = PoseTracker(max_persons, len(settings.layout.joints))
        self._estimate_poses: FrameEstimator | None = None
        self._estimated_poses: list[np.ndarray] = []
        self._estimation_time = -math.inf
        self._buffer: deque[_BufferedFrame] = deque()
        self._merger = SegmentMerger()
        self._labels: dict[int, tuple[str | None, float]] = {}  # of the last window, by track id
        self._size, self._origin, self._window_index = (0, 0), 0.0, 0
        self._previous_start: float | None = None
        self._sparse_frame_count = 0
        recognizer.classifier.warm_up()

    @property
    def layout(self) -> Layout:
        return self._settings.layout

    def process_frame(self, image: Any, timestamp: float, poses: Any = None) -> list[Track]:
        """Take a (height, width, rgb) uint8 image at `timestamp` seconds, and return its persons.

        `poses` is (persons, joints, xy and optionally a score) in pixels. None estimates them.
        """
        return self.process_decoded_frame(*create_frame(image), timestamp, poses)

    def process_decoded_frame(
        self, frame: Frame, size: tuple[int, int], timestamp: float, poses: Any = None
    ) -> list[Track]:
        previous = self._buffer[-1].timestamp if self._buffer else -math.inf
        if not (isinstance(timestamp, Real) and previous < timestamp < math.inf):
            raise JoloError(f"timestamp is {timestamp}; expected seconds after {previous}")
        if not self._buffer:
            self._size, self._origin = size, timestamp
        if size != self._size:
            raise JoloError(f"the image's size is {size}; expected the first one's, {self._size}")
        joints = self._prepare_joints(frame, timestamp, poses)
        is_sparse = timestamp - previous > self._window
        self._sparse_frame_count = self._sparse_frame_count + 1 if is_sparse else 0
        if self._sparse_frame_count == _SPARSE_FRAME_COUNT:
            warnings.warn(
                f"frames are {timestamp - previous:g} s apart, so no window of {self._window:g} s "
                "can be labeled. Timestamps must be in seconds",
                stacklevel=3,
            )
        self._label_windows_until(timestamp + _TOLERANCE_SECONDS)
        track_ids = self._tracker.update_tracks(joints[..., :2])
        self._buffer.append(_BufferedFrame(timestamp, frame, joints, track_ids))
        while self._buffer[0].timestamp < timestamp - self._window - _TOLERANCE_SECONDS:
            self._buffer.popleft()
        return [
            Track(track_id, box, pose.copy(), *self._labels.get(track_id, _NO_LABEL))
            for track_id, pose in zip(track_ids.tolist(), joints, strict=True)
            if track_id >= 0 and (box := compute_box(pose[:, :2], size))
        ]

    def finish(self) -> None:
        """Label the last window, and end every segment. Call it once, after the last frame."""
        if len(self._buffer) > 1:
            end = 2 * self._buffer[-1].timestamp - self._buffer[-2].timestamp
            self._label_windows_until(end - _TOLERANCE_SECONDS)
            self._label_window(min(max(end - self._window, self._origin), self._next_start), end)
        for segment in self._merger.close_segments(math.inf):
            self._on_segment(segment)

    @property
    def _next_start(self) -> float:
        return self._origin + self._window_index * self._stride

    def _label_windows_until(self, time: float) -> None:
        """Label the windows that end by `time`, and skip those after the last buffered frame."""
        while (start := self._next_start) + self._window <= time:
            self._label_window(start, start + (self._window + self._stride) / 2)
            skipped_count = math.floor((time - start - self._window) / self._stride)
            is_buffered = start < self._buffer[-1].timestamp
            self._window_index += 1 if is_buffered else max(skipped_count, 1)

    def _prepare_joints(self, frame: Frame, timestamp: float, poses: Any) -> np.ndarray:
        layout = self._supplied_layout
        if poses is None:
            estimator = get_estimator(self._settings.estimator)
            if self._estimate_poses is None:
                self._estimate_poses = estimator.start_session(self._size, self._max_persons)
            if timestamp - self._estimation_time >= _MIN_ESTIMATION_INTERVAL_SECONDS:
                self._estimated_poses = self._estimate_poses(frame, timestamp)
                self._estimation_time = timestamp
            layout, poses = estimator.layout, self._estimated_poses
        sequence = create_poses([poses], layout, self._size).convert_layout(self.layout)
        if (count := sequence.positions.shape[1]) > self._max_persons:
            raise JoloError(f"got {count} poses; expected at most max_persons={self._max_persons}")
        joints = np.full((self._max_persons, len(self.layout.joints), 3), np.nan, np.float32)
        joints[:count, :, :2] = sequence.positions[0]
        if len(poses):
            joints[:count, :, 2] = 1 if sequence.scores is None else sequence.scores[0]
        return joints

    def _label_window(self, start: float, right: float) -> None:
        """`right` is the last time that is nearer to this window's center than to the next's."""
        left = (
            start
            if self._previous_start is None
            else max((self._previous_start + start + self._window) / 2, start)
        )
        right, self._previous_start = min(right, start + self._window), start
        self._merger.truncate_segments(left)
        low, high = start - _TOLERANCE_SECONDS, start + self._window - _TOLERANCE_SECONDS
        previous_labels, self._labels, boxes = self._labels, {}, {}
        if entries := [entry for entry in self._buffer if low <= entry.timestamp < high]:
            timestamps, frames, joint_arrays, track_ids = zip(*entries, strict=True)
            joints = np.stack(joint_arrays)
            poses = PoseSequence(
                self.layout, joints[..., :2], joints[..., 2], frame_size=self._size
            )
            video = create_video(frames, self._size, np.array(timestamps) - self._origin)
            reader = create_array_reader(
                video, TrackedPoses(poses, np.stack(track_ids)), self._settings
            )
            time_range = ClipRange(start - self._origin)
            windows = list_track_windows(reader, time_range, (left, right), per_person=True)
            for window, label, score in self._labeler.label_windows(reader, windows):
                assert window.time_range.track_ids
                [track_id] = window.time_range.track_ids
                self._labels[track_id], boxes[track_id] = (label, score), window.box
                self._merger.add_window(window, label, score)
        for segment in self._merger.close_segments(right):
            self._on_segment(segment)
        time = round(start + self._window, 3)
        for track_id in sorted(previous_labels.keys() | self._labels.keys()):
            label, score = self._labels.get(track_id, _NO_LABEL)
            if label != previous_labels.get(track_id, _NO_LABEL)[0]:
                self._on_label(LabelChange(time, track_id, label, score, boxes.get(track_id)))
