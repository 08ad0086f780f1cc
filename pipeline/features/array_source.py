"""Frames and poses in memory, with the interface of a video's files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.config import FeatureConfig
from pipeline.datasets.types import ClipSources
from pipeline.errors import JoloError
from pipeline.features.source_reader import SourceReader
from pipeline.poses.formats.options import require_plausible_units
from pipeline.poses.layouts import Layout
from pipeline.poses.sequence import PoseSequence, mark_missing_joints
from pipeline.poses.track_selection import TrackedPoses
from pipeline.video.frame import Frame, RgbFrame, VideoDecoder

_NAME = "arrays"


def create_frame(image: Any) -> tuple[Frame, tuple[int, int]]:
    """Return a frame with a copy of `image`, since a camera may reuse its buffer, and its size."""
    pixels = np.array(image)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise JoloError(
            f"expected an image of shape (height, width, 3) and dtype uint8, got {pixels.shape} "
            f"and {pixels.dtype}"
        )
    return RgbFrame(lambda: pixels), (pixels.shape[1], pixels.shape[0])


def _stack_frames(frame_poses: Any, layout: Layout, dimensions: int) -> np.ndarray:
    """Pad each frame's persons with NaN, since a detector returns any number of them."""
    joint_count = len(layout.joints)
    expected = f"expected a frame's poses to have shape (persons, {joint_count}, {dimensions} or 3)"
    try:
        arrays = [np.asarray(poses, np.float32) for poses in frame_poses]
    except (TypeError, ValueError) as error:
        raise JoloError(f"{expected}: {error}") from error
    arrays = [array if array.size else np.empty(0) for array in arrays]
    pose_shape = next((array.shape[1:] for array in arrays if array.size), (joint_count, 3))
    for array in filter(len, map(np.atleast_1d, arrays)):
        if array.ndim != 3:
            raise JoloError(f"{expected}, got {array.shape}. A single person needs that axis too")
        if array.shape[1:] != pose_shape or pose_shape[1] not in (dimensions, 3):
            raise JoloError(f"{expected}, the same in every frame, got {array.shape}")
        if pose_shape[0] != joint_count:
            raise JoloError(
                f"{expected} for layout {layout.name}, got {array.shape}. "
                "Pass their `layout` to `open_arrays` or `OnlineRecognizer`"
            )
    person_count = max(map(len, arrays), default=0) or 1
    joints = np.full((len(arrays), person_count, *pose_shape), np.nan, np.float32)
    for padded, array in zip(joints, arrays, strict=True):
        padded[: len(array)] = array.reshape(-1, *pose_shape)
    return joints


def create_poses(
    frame_poses: Any, layout: Layout, size: tuple[int, int] | None, dimensions: int = 2
) -> PoseSequence:
    """Take (persons, joints, channels) per frame: xyz, or xy in pixels and any score."""
    joints = _stack_frames(frame_poses, layout, dimensions)
    if dimensions == 3:
        return mark_missing_joints(PoseSequence(layout, keypoints_3d=joints))
    scores = joints[..., 2] if joints.shape[3] == 3 else None
    poses = mark_missing_joints(PoseSequence(layout, joints[..., :2], scores, frame_size=size))
    require_plausible_units(Path("poses"), poses, "multiply them by the width and height")
    return poses


def create_video(
    frames: Sequence[Frame], size: tuple[int, int], timestamps: np.ndarray
) -> VideoDecoder:
    return VideoDecoder(Path(_NAME), size, timestamps, lambda: iter(frames))


def create_array_reader(
    video: VideoDecoder | None, tracked_poses: TrackedPoses, settings: FeatureConfig
) -> SourceReader:
    reader = SourceReader(ClipSources(_NAME, video=_NAME if video else None), settings)
    reader.tracked_poses = tracked_poses
    if video:
        reader.video = video
    return reader
