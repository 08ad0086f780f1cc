"""Conversion of a flat list of detections, which most formats store, to a PoseSequence."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import NoPersonError
from pipeline.poses.formats.options import LAYOUTS_BY_JOINT_COUNT, PoseReadOptions, resolve_layout
from pipeline.poses.sequence import PoseSequence, group_detections_by_frame

# COCO-WholeBody starts with coco17, and Halpe's full body with halpe26.
_BODY_JOINT_COUNTS = {133: 17, 136: 26}


def stack_detections(path: Path, persons: Sequence[Any], channel_count: int) -> np.ndarray:
    """Stack one list of values per detection into (detections, joints, channel_count)."""
    if not persons:
        raise NoPersonError(f"{path}: no person detected in any frame")
    return np.array(persons, np.float32).reshape(len(persons), -1, channel_count)


def build_sequence(
    path: Path,
    frame_indices: Sequence[int] | np.ndarray,
    rows: np.ndarray,  # (detections, joints, xy or xy and score)
    frame_count: int,
    options: PoseReadOptions,
    default_layouts: Mapping[int, str] = LAYOUTS_BY_JOINT_COUNT,
) -> PoseSequence:
    indices = np.asarray(frame_indices, np.int64)
    if len(invalid := indices[(indices < 0) | (indices >= frame_count)]):
        raise ValueError(f"expected frame indices in [0, {frame_count}), got {invalid[0]}")
    if not options.layout or len(options.layout.joints) != rows.shape[1]:
        rows = rows[:, : _BODY_JOINT_COUNTS.get(rows.shape[1])]
    layout = resolve_layout(path, rows.shape[1], options, default_layouts)
    joints = group_detections_by_frame(path, indices, rows, frame_count)
    scores = joints[..., 2] if rows.shape[2] == 3 else None
    return PoseSequence(layout, keypoints=joints[..., :2], scores=scores)
