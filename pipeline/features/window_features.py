"""Features of overlapping windows, with each frame's flow and scene images computed once.

A frame is computed for the first window that contains it, with that window's patch size, smoothing
and crop box. The plan depends only on timestamps and tracks, so a file and a live source agree.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.datasets.types import ClipRange
from pipeline.errors import NoPersonError
from pipeline.features.alignment import get_frame_slice, select_main_tracks
from pipeline.features.extract import FeatureRequest, extract_features
from pipeline.features.frame_sampling import sample_frame_indices, sample_segment_midpoints
from pipeline.features.patch_geometry import FrameSelection
from pipeline.features.source_reader import SourceReader
from pipeline.features.types import Features
from pipeline.flow.batch import FlowSolver

# Scene images per window. Several persons get fewer each, so that the encoder keeps up with them.
_SINGLE_PERSON_IMAGE_COUNT, _MULTI_PERSON_IMAGE_COUNT = 4, 2


class WindowFeatures(NamedTuple):
    features: Features  # `frames` has only the images that no earlier window had, and may be absent
    scene_timestamps: np.ndarray  # of those images


@dataclass(frozen=True)
class _WindowPlan:
    request: FeatureRequest
    track_ids: Sequence[int]
    pair_timestamps: np.ndarray  # of each flow pair's first frame
    scene_timestamps: np.ndarray


class WindowExtractor:
    """Takes one video's windows in order of their start, in any number of calls."""

    def __init__(self, solver: FlowSolver, stride_fraction: float) -> None:
        """`stride_fraction` is the stride divided by the window's duration."""
        self._solver = solver
        # So that a person's first window, whose frames are all new, is no slower than later ones.
        self._max_new_image_count = max(
            round(_SINGLE_PERSON_IMAGE_COUNT * stride_fraction), _MULTI_PERSON_IMAGE_COUNT
        )
        self._step_timestamps = np.empty(0)  # of the latest window's sampled frames
        self._planned_pairs: dict[int, np.ndarray] = {}  # pair timestamps, by track id
        self._scene_ends: dict[tuple[int, ...] | None, float] = {}  # by `ClipRange.track_ids`
        self._flows: dict[int, dict[float, np.ndarray]] = {}  # by track id and pair timestamp

    def extract_windows(
        self, reader: SourceReader, time_ranges: Sequence[ClipRange], modalities: Sequence[str]
    ) -> Iterator[WindowFeatures]:
        counts = Counter(time_range.start for time_range in time_ranges)
        plans = [self._plan_window(reader, r, modalities, counts[r.start]) for r in time_ranges]
        results = extract_features(reader, [plan.request for plan in plans], self._solver)
        for plan, features in zip(plans, results, strict=True):
            if "jfp" in features.arrays:
                self._merge_flow(plan, features.arrays["jfp"])
            yield WindowFeatures(features, plan.scene_timestamps)

    def _plan_window(
        self,
        reader: SourceReader,
        time_range: ClipRange,
        modalities: Sequence[str],
        person_count: int,
    ) -> _WindowPlan:
        track_ids: Sequence[int] = ()
        step_indices = scene_indices = np.empty(0, int)
        pair_timestamps = scene_timestamps = np.empty(0)
        first_pairs = []
        if "jfp" in modalities:
            aligned = reader.get_aligned_video("jfp")
            frames = get_frame_slice(time_range, aligned.video.timestamps)
            poses = aligned.get_pose_slice(frames)
            with suppress(NoPersonError):  # extraction reports it in the window's features
                track_ids = select_main_tracks(aligned.tracked_poses, poses, time_range)
            step_indices = self._sample_steps(aligned.video.timestamps[frames])
            pair_timestamps = self._step_timestamps[:-1]
            first_pairs = [self._reserve_pairs(i, pair_timestamps) for i in track_ids]
        if "frames" in modalities:
            timestamps = reader.get_aligned_video("frames").video.timestamps
            timestamps = timestamps[get_frame_slice(time_range, timestamps)]
            scene_indices = self._sample_scene(time_range.track_ids, timestamps, person_count)
            scene_timestamps = timestamps[scene_indices]
        names = tuple(name for name in modalities if name != "frames" or len(scene_indices))
        selection = FrameSelection(step_indices, first_pairs, scene_indices)
        request = FeatureRequest(time_range, names, selection)
        return _WindowPlan(request, track_ids, pair_timestamps, scene_timestamps)

    def _sample_steps(self, timestamps: np.ndarray) -> np.ndarray:
        """Continue the previous window's sampling, so that the windows have the same pairs."""
        known = self._step_timestamps[self._step_timestamps >= timestamps[0]]
        *indices, last = np.searchsorted(timestamps, known) if len(known) > 1 else [0]
        steps = np.array([*indices, *(last + sample_frame_indices(timestamps[last:]))])
        self._step_timestamps = timestamps[steps]
        return steps

    def _reserve_pairs(self, track_id: int, timestamps: np.ndarray) -> int:
        """Return how many of a track's first pairs an earlier window computes."""
        planned = self._planned_pairs
        count = int(np.isin(timestamps, planned.get(track_id, ())).sum())
        if len(timestamps):
            self._planned_pairs = {i: t for i, t in planned.items() if t[-1] >= timestamps[0]}
            self._planned_pairs[track_id] = timestamps
        return count

    def _sample_scene(
        self, track_ids: tuple[int, ...] | None, timestamps: np.ndarray, person_count: int
    ) -> np.ndarray:
        """Sample the frames that follow those already sampled, in proportion to their number."""
        ends = self._scene_ends = {k: t for k, t in self._scene_ends.items() if t >= timestamps[0]}
        first = int(np.searchsorted(timestamps, ends.get(track_ids, -np.inf), side="right"))
        new_count = len(timestamps) - first
        image_count = _SINGLE_PERSON_IMAGE_COUNT if person_count == 1 else _MULTI_PERSON_IMAGE_COUNT
        count = min(
            round(image_count * new_count / len(timestamps)), new_count, self._max_new_image_count
        )
        if count:
            ends[track_ids] = timestamps[-1]
        return first + sample_segment_midpoints(new_count, count)

    def _merge_flow(self, plan: _WindowPlan, flow: np.ndarray) -> None:
        """Fill in the pairs of earlier windows, and retain this window's."""
        timestamps = plan.pair_timestamps.tolist()
        self._flows = {i: f for i, f in self._flows.items() if max(f) >= timestamps[0]}
        for person, track_id in enumerate(plan.track_ids):
            known = self._flows.get(track_id, {})
            for pair, timestamp in enumerate(timestamps):
                if timestamp in known:
                    flow[pair, person] = known[timestamp]
            self._flows[track_id] = dict(zip(timestamps, flow[:, person], strict=True))
