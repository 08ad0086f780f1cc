"""The format-independent representation of one video's poses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from pipeline.poses.layouts import Layout
from pipeline.utils import limits

MIN_SCORE = 0.05  # a joint with a lower score is treated as missing
NORMALIZED_FRAME_SIZE = (1, 1)  # the frame size of coordinates normalized to [0, 1]

_JOINT_ARRAYS = ("keypoints", "scores", "keypoints_3d", "depth_keypoints")


@dataclass(frozen=True)
class PoseSequence:
    """Joint arrays are float32 with leading axes (frames, persons, joints); missing is NaN."""

    layout: Layout
    keypoints: np.ndarray | None = None  # (..., xy) in the upright color frame
    scores: np.ndarray | None = None  # (...), None if unscored
    keypoints_3d: np.ndarray | None = None  # (..., xyz)
    depth_keypoints: np.ndarray | None = None  # (..., xy) in the depth frame
    body_ids: np.ndarray | None = None  # (frames, persons) from a sensor's tracker, -1 if empty
    frame_size: tuple[int, int] | None = None  # (width, height); None means the video's size
    nominal_fps: float | None = None  # the format's conventional frame rate
    omits_empty_frames: bool = False  # if so, the frame count is a lower bound

    @property
    def positions(self) -> np.ndarray:
        """`keypoints_3d` if present, else `keypoints`."""
        positions = self.keypoints if self.keypoints_3d is None else self.keypoints_3d
        assert positions is not None
        return positions

    def __len__(self) -> int:
        return len(self.positions)

    def map_arrays(self, transform: Callable[[np.ndarray], np.ndarray]) -> "PoseSequence":
        """Apply `transform` to each joint array. `body_ids` is dropped."""
        arrays = {name: getattr(self, name) for name in _JOINT_ARRAYS}
        transformed = {key: transform(array) for key, array in arrays.items() if array is not None}
        return replace(self, body_ids=None, **transformed)  # type: ignore[arg-type]

    def convert_layout(self, layout: Layout) -> "PoseSequence":
        if layout == self.layout:
            return self
        first, second = np.array(self.layout.get_source_joints(layout)).T
        converted = self.map_arrays(lambda array: (array[:, :, first] + array[:, :, second]) / 2)
        return replace(converted, layout=layout)

    def rescale_to_frame(self, size: tuple[int, int]) -> "PoseSequence":
        """Return a copy with `keypoints` in pixels of a frame of `size`, (width, height)."""
        keypoints = self.keypoints
        if keypoints is not None and self.frame_size not in (None, size):
            scale = (np.array(size) / self.frame_size).astype(np.float32)
            half_pixel = np.float32(0 if self.frame_size == NORMALIZED_FRAME_SIZE else 0.5)
            keypoints = (keypoints + half_pixel) * scale - half_pixel
        return replace(self, keypoints=keypoints, frame_size=size)


def mark_missing_joints(poses: PoseSequence) -> PoseSequence:
    """Set joints to NaN in place if they are non-finite, at the origin or below MIN_SCORE."""
    if poses.scores is not None and not np.nan_to_num(poses.scores).any():
        poses = replace(poses, scores=None)
    for array in (poses.keypoints, poses.keypoints_3d, poses.depth_keypoints):
        if array is not None:
            l1_norm = np.abs(array[..., 0])
            for axis in range(1, array.shape[-1]):
                l1_norm += np.abs(array[..., axis])
            missing = ~((l1_norm > 0) & (l1_norm < 1e9))
            if poses.scores is not None:
                missing |= ~(poses.scores >= MIN_SCORE)
            array[missing] = np.nan
    return poses


def group_detections_by_frame(
    source: Path, indices: np.ndarray, rows: np.ndarray, frame_count: int, fill: float = np.nan
) -> np.ndarray:
    """Scatter `rows` to (frames, persons, ...) by frame `indices`, keeping the order in a frame."""
    limits.require_within_limit(source, "frames", frame_count, limits.MAX_FRAME_COUNT)
    order = np.argsort(indices, kind="stable")
    sorted_indices = indices[order]
    slots = np.arange(len(indices)) - np.searchsorted(sorted_indices, sorted_indices)
    shape = (frame_count, int(slots.max(initial=0)) + 1, *rows.shape[1:])
    require_pose_shape(source, shape)
    grouped = np.full(shape, fill, rows.dtype)
    grouped[sorted_indices, slots] = rows[order]
    return grouped


def create_pose_sequence(
    source: Path, layout: Layout, frame_poses: Sequence[Sequence[np.ndarray]], size: tuple[int, int]
) -> PoseSequence:
    """Stack each frame's (joints, xy and score) poses, which are in pixels of `size`."""
    indices = np.repeat(np.arange(len(frame_poses)), list(map(len, frame_poses)))
    rows = np.array(list(chain(*frame_poses)), np.float32).reshape(-1, len(layout.joints), 3)
    joints = group_detections_by_frame(source, indices, rows, len(frame_poses))
    return PoseSequence(layout, joints[..., :2], joints[..., 2], frame_size=size)


def require_pose_shape(source: Path, shape: tuple[int, ...]) -> None:
    frame_count, person_count, joint_count = (*shape, 1)[:3]
    slot_count = frame_count * person_count * joint_count
    for unit, count, limit in (
        ("frames", frame_count, limits.MAX_FRAME_COUNT),
        ("persons in one frame", person_count, limits.MAX_PERSONS_PER_FRAME),
        ("joints", joint_count, limits.MAX_JOINT_COUNT),
        ("frames x persons x joints", slot_count, limits.MAX_POSE_JOINT_SLOTS),
    ):
        limits.require_within_limit(source, unit, count, limit)
