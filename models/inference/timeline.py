"""Sliding windows over a long video, and merging their labels into segments."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from pipeline.datasets.types import ClipRange
from pipeline.errors import JoloError
from pipeline.features.source_reader import SourceReader
from pipeline.poses.track_matching import Box

UNKNOWN_LABEL = "unknown"  # of an action that is none of the run's classes
_MIN_WINDOW_SECONDS = 0.25
_MIN_STRIDE_SECONDS = 0.02
_EPSILON_SECONDS = 1e-6


@dataclass(frozen=True)
class Segment:
    start: float  # seconds
    end: float
    person: int | None  # a track id; None if the label is not per person
    label: str
    score: float  # the mean over its windows
    box: Box | None = field(default=None, compare=False)  # of the person's joints over its windows


@dataclass(frozen=True, slots=True)
class TimeWindow:
    time_range: ClipRange
    start: float  # start and end bound the times that are nearest to this window's center
    end: float
    box: Box | None = None


WindowPrediction = tuple[TimeWindow, str | None, float]  # the label is None under the threshold


def compute_box(points: np.ndarray, size: tuple[int, int] | None = None) -> Box | None:
    """Bound (..., xy) `points` within a frame of `size`. Return None if all are NaN."""
    points = points.reshape(-1, 2)
    corners = np.array([np.fmin.reduce(points), np.fmax.reduce(points)], float)
    left, top, right, bottom = (
        (corners.clip(0, size) if size else corners).round(1).ravel().tolist()
    )
    return None if math.isnan(left) else (left, top, right, bottom)


def require_valid_window(length: float, stride: float) -> None:
    if not (_MIN_WINDOW_SECONDS <= length < math.inf and _MIN_STRIDE_SECONDS <= stride < math.inf):
        raise JoloError(
            f"expected a window of at least {_MIN_WINDOW_SECONDS} s and a stride of at least "
            f"{_MIN_STRIDE_SECONDS} s, got {length:g} and {stride:g}"
        )


def list_track_windows(
    source_reader: SourceReader,
    time_range: ClipRange,
    bounds: tuple[float, float],
    per_person: bool,
) -> list[TimeWindow]:
    """Return a window for each person in `time_range`, or one for all. None if it has no person."""
    times, tracked, size = (
        source_reader.pose_timestamps,
        source_reader.tracked_poses,
        source_reader.video_size,
    )
    frames = slice(
        *np.searchsorted(times, [time_range.start - 0.001, (time_range.end or math.inf) - 0.001])
    )
    if frames.stop - frames.start < 2 or times[frames.stop - 1] - times[frames.start] < 0.1:
        return []  # a gap in variable-frame-rate video
    track_ids = tracked.select_valid_tracks(frames)
    if not per_person:
        return [TimeWindow(time_range, *bounds)] * bool(track_ids)
    windows = []
    for track_id in track_ids:
        poses = tracked.select_tracks(frames, [track_id])
        keypoints = (poses.rescale_to_frame(size) if size else poses).keypoints
        box = None if keypoints is None else compute_box(keypoints, size)
        windows.append(TimeWindow(replace(time_range, track_ids=(track_id,)), *bounds, box))
    return windows


def plan_windows(
    source_reader: SourceReader, length: float, stride: float, per_person: bool
) -> list[TimeWindow]:
    """List the windows that contain a person, by start time. The last ends with the video."""
    require_valid_window(length, stride)
    times = source_reader.pose_timestamps
    duration = float(times[-1] + (times[-1] - times[-2] if len(times) > 1 else 0))
    last_start = max(duration - length, 0)
    starts = [*np.arange(0, last_start - 1e-3, stride).tolist(), last_start]
    boundaries = [0, *((a + b + length) / 2 for a, b in pairwise(starts)), duration]
    windows = []
    for start, (left, right) in zip(starts, pairwise(boundaries), strict=True):
        end = min(start + length, duration)
        bounds = max(left, start), min(right, end)
        windows += list_track_windows(source_reader, ClipRange(start, end), bounds, per_person)
    return windows


class SegmentMerger:
    """Merges each person's adjacent windows that have the same label."""

    def __init__(self) -> None:
        self._segments: list[
            tuple[Segment, int]
        ] = []  # with window counts, in order of their start
        self._last_indices: dict[int | None, int] = {}  # into `_segments`, by person

    def add_window(self, window: TimeWindow, label: str | None, score: float) -> None:
        if label is None:
            return
        person = window.time_range.track_ids[0] if window.time_range.track_ids else None
        if (index := self._last_indices.get(person)) is not None:
            segment, count = self._segments[index]
            if segment.label == label and segment.end >= window.start - _EPSILON_SECONDS:
                box = (
                    segment.box and window.box and compute_box(np.array([segment.box, window.box]))
                )
                score = (segment.score * count + score) / (count + 1)
                self._segments[index] = (
                    replace(segment, end=window.end, score=score, box=box),
                    count + 1,
                )
                return
        self._last_indices[person] = len(self._segments)
        self._segments.append(
            (Segment(window.start, window.end, person, label, score, window.box), 1)
        )

    def truncate_segments(self, time: float) -> None:
        self._segments = [(replace(s, end=min(s.end, time)), count) for s, count in self._segments]

    def close_segments(self, time: float) -> list[Segment]:
        """Remove and return the segments that end before `time`."""
        closed = [s for s, _ in self._segments if s.end < time - _EPSILON_SECONDS]
        self._segments = [
            (s, count) for s, count in self._segments if s.end >= time - _EPSILON_SECONDS
        ]
        self._last_indices = {s.person: index for index, (s, _) in enumerate(self._segments)}
        return [replace(s, start=round(s.start, 3), end=round(s.end, 3)) for s in closed]


def merge_windows(predictions: Iterable[WindowPrediction]) -> list[Segment]:
    merger = SegmentMerger()
    for prediction in predictions:
        merger.add_window(*prediction)
    return merger.close_segments(math.inf)
