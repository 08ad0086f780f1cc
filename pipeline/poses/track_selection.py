"""Ranking of the tracks in a frame range, and rejection of spurious ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.poses.sequence import PoseSequence
from pipeline.poses.tracking import assign_track_ids, compute_body_size

_MIN_SIZE_RATIO = 0.25  # of a second person to the main one


@dataclass(frozen=True)
class _TrackStatistics:
    track_id: int
    frame_count: int
    joint_count: float  # mean number of visible joints
    size: float
    motion: float  # RMS deviation of a joint from its mean position, averaged over joints
    is_wide: bool  # a sensor track whose width is usually near its height, typical of furniture

    @property
    def prominence(self) -> float:
        return self.frame_count * self.joint_count * (self.motion + 0.1 * self.size)


@dataclass(frozen=True)
class TrackedPoses:
    poses: PoseSequence
    track_ids: np.ndarray  # (frames, persons): each detection's track id, -1 for an empty slot

    @classmethod
    def from_poses(cls, poses: PoseSequence) -> "TrackedPoses":
        return cls(poses, assign_track_ids(poses))

    def select_valid_tracks(self, frames: slice) -> list[int]:
        """Return the ids of the non-spurious tracks in `frames`, most prominent first."""
        track_ids, positions = self.track_ids[frames], self.poses.positions[frames]
        unique_ids = np.unique(track_ids[track_ids >= 0]).tolist()
        if len(unique_ids) < 2:
            return unique_ids
        from_sensor = self.poses.body_ids is not None
        tracks = [_measure_track(i, positions[track_ids == i], from_sensor) for i in unique_ids]
        tracks.sort(key=lambda track: -track.prominence)
        min_length = max(track.frame_count for track in tracks) / 4
        main = next((t for t in tracks if not t.is_wide and t.frame_count > min_length), tracks[0])
        others = [t for t in tracks if t is not main and not _is_spurious(t, main, from_sensor)]
        large = [track for track in others if track.size >= _MIN_SIZE_RATIO * main.size]
        # In a group, small tracks are distant persons. They never precede the two main persons.
        small = [track for track in others if large and track not in large]
        return [track.track_id for track in (main, *large, *small)]

    def select_tracks(self, frames: slice, tracks: Sequence[int]) -> PoseSequence:
        """Return the poses in `frames` with one person per track id, in the order of `tracks`."""
        matches = self.track_ids[frames][:, None, :] == np.array(tracks, np.int32)[:, None]
        slots, missing = matches.argmax(axis=2), ~matches.any(axis=2)

        def gather_tracks(array: np.ndarray) -> np.ndarray:
            selected = array[frames][np.arange(len(slots))[:, None], slots]
            selected[missing] = np.nan
            return selected

        return self.poses.map_arrays(gather_tracks)


def _measure_track(track_id: int, poses: np.ndarray, from_sensor: bool) -> _TrackStatistics:
    """`poses` is (frames with a detection, joints, coordinates)."""
    visible = ~np.isnan(poses[..., 0])
    counts = np.maximum(visible.sum(axis=0), 1)
    offsets = poses - np.nansum(poses, axis=0) / counts[:, None]
    deviations = np.sqrt(np.nansum(offsets * offsets, axis=(0, 2)) / counts)
    size = float(np.median([compute_body_size(pose) for pose in poses[:: len(poses) // 8 + 1]]))
    is_wide = False
    if from_sensor:
        extent = np.fmax.reduce(poses, axis=1) - np.fmin.reduce(poses, axis=1)
        is_wide = bool(np.mean(extent[:, 0] > 0.8 * extent[:, 1]) > 0.7)
    motion = float(deviations[visible.any(axis=0)].mean())
    return _TrackStatistics(track_id, len(poses), visible.sum() / len(poses), size, motion, is_wide)


def _is_spurious(track: _TrackStatistics, main: _TrackStatistics, from_sensor: bool) -> bool:
    # The postural sway of a person who stands still exceeds 0.3 % of the body size.
    is_static = from_sensor and track.motion < min(0.003 * track.size, 0.2 * main.motion)
    return (
        track.frame_count < min(0.2 * main.frame_count, 30)
        or track.joint_count < 0.35 * main.joint_count
        or (track.is_wide and track.motion < main.motion)
        or is_static
    )
