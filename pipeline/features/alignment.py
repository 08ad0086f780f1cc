"""Temporal and spatial alignment of poses with video frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.config import MAX_PERSONS, FeatureConfig
from pipeline.datasets.types import ClipRange
from pipeline.errors import JoloError, NoPersonError, VideoError
from pipeline.features.patch_geometry import ClipKeypoints
from pipeline.poses.sequence import PoseSequence
from pipeline.poses.track_selection import TrackedPoses
from pipeline.video.frame import VideoDecoder

_FRAME_TOLERANCE = 2  # between the pose count and the frame count
_SECONDS_TOLERANCE = 1.0  # the same tolerance, for alignment by timestamp


def get_frame_slice(time_range: ClipRange, timestamps: np.ndarray) -> slice:
    """Return the frames with timestamps in [start, end), with a tolerance of 1 ms."""
    end = np.inf if time_range.end is None else time_range.end
    start, stop = np.searchsorted(timestamps, np.array([time_range.start, end]) - 0.001).tolist()
    if start == stop or (time_range.end is not None and end > timestamps[-1] + _SECONDS_TOLERANCE):
        raise JoloError(
            f"clip range start={time_range.start:g} s, end={end:g} s is empty or exceeds the "
            f"video: the last frame is at {timestamps[-1]:.2f} s"
        )
    return slice(start, stop)


def select_main_tracks(
    tracked: TrackedPoses, frames: slice, time_range: ClipRange
) -> Sequence[int]:
    track_ids = time_range.track_ids or tracked.select_valid_tracks(frames)[:MAX_PERSONS]
    if not track_ids:
        raise NoPersonError("no person detected in any frame")
    return track_ids


@dataclass(frozen=True)
class PoseAlignedVideo:
    """A video, its tracked poses, and the mapping from frames to poses."""

    video: VideoDecoder
    tracked_poses: TrackedPoses
    pose_positions: np.ndarray  # (frames,) fractional pose indices
    is_depth: bool
    patch_size: float | None
    settings: FeatureConfig

    def get_pose_slice(self, frames: slice) -> slice:
        positions = self.pose_positions[frames]
        return slice(int(positions[0]), int(np.ceil(positions[-1])) + 1)

    def interpolate_keypoints(self, frames: slice, track_ids: Sequence[int]) -> np.ndarray:
        """Return (frames, tracks, joints, xy) in the video's pixels, interpolated between poses."""
        pose_slice = self.get_pose_slice(frames)
        poses = self.tracked_poses.select_tracks(pose_slice, track_ids)
        if self.is_depth:
            poses = replace(poses, keypoints=poses.depth_keypoints, frame_size=None)
        keypoints = poses.rescale_to_frame(self.video.size).keypoints
        if keypoints is None:
            raise JoloError(f"{self.video.path}: its poses have no pixel coordinates")
        # Append one NaN pose, which all frames past the end of the pose file map to.
        keypoints = np.concatenate([keypoints, np.full((1, *keypoints.shape[1:]), np.nan, "f4")])
        positions = self.pose_positions[frames] - pose_slice.start
        before, after = (
            keypoints.take(round_index(positions).astype(int), 0, mode="clip")
            for round_index in (np.floor, np.ceil)
        )
        return before + (after - before) * (positions % 1).astype(np.float32)[:, None, None, None]

    def get_clip_poses(self, time_range: ClipRange) -> tuple[slice, PoseSequence]:
        """Return the frame slice of `time_range`, and the main tracks' poses in those frames."""
        frames = get_frame_slice(time_range, self.video.timestamps)
        track_ids = select_main_tracks(self.tracked_poses, self.get_pose_slice(frames), time_range)
        keypoints = self.interpolate_keypoints(frames, track_ids)
        return frames, PoseSequence(self.tracked_poses.poses.layout, keypoints)

    def get_clip_keypoints(self, time_range: ClipRange) -> tuple[slice, ClipKeypoints]:
        frames, poses = self.get_clip_poses(time_range)
        layout = poses.layout.anchor_layout
        anchors = poses.convert_layout(layout).positions
        inside = ((anchors >= -0.5) & (anchors < np.array(self.video.size) - 0.5)).all(axis=-1)
        if not inside.any():
            raise NoPersonError(f"{self.video.path}: no joint is inside the frame")
        anchors[~inside] = np.nan
        timestamps = self.video.timestamps[frames]
        return frames, ClipKeypoints(
            timestamps,
            anchors,
            layout.bones,
            self.patch_size,
            self.settings.patch_scale,
            self.settings.patch_smoothing,
        )


def align_poses_to_frames(
    video: VideoDecoder, tracked: TrackedPoses, settings: FeatureConfig
) -> np.ndarray:
    """Return the fractional pose index of each video frame."""
    poses, frame_count = tracked.poses, len(video.timestamps)
    indices, count_difference = np.arange(frame_count, dtype=float), len(poses) - frame_count
    if poses.omits_empty_frames and count_difference == 1 and (tracked.track_ids[0] < 0).all():
        return indices + 1  # the file's frame numbers are 1-based
    by_time = poses.nominal_fps and settings.poses_by_time
    is_open_ended = poses.omits_empty_frames and count_difference < 0
    if not by_time and (abs(count_difference) <= _FRAME_TOLERANCE or is_open_ended):
        return indices
    if poses.nominal_fps:
        positions = (video.timestamps * poses.nominal_fps).round(3)
        tolerance = _SECONDS_TOLERANCE * poses.nominal_fps if by_time else _FRAME_TOLERANCE
        if abs(len(poses) - 1 - positions[-1]) <= tolerance:
            return positions
    raise VideoError(
        f"{video.path}: {frame_count} frames ({video.timestamps[-1]:.1f} s) but {len(poses)} "
        "poses. Estimate poses on every frame of this video"
    )
