"""Ultralytics YOLO-pose labels: a text file per frame that has a detection, a line per person.

A line is the class, the box (center, size), the joints with or without scores, an optional
confidence and an optional track id. Coordinates are normalized to [0, 1].
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.errors import JoloError, NoPersonError
from pipeline.poses.formats.detections import build_sequence
from pipeline.poses.formats.frame_files import FrameFiles, read_frame_file
from pipeline.poses.formats.options import PoseReadOptions
from pipeline.poses.sequence import NORMALIZED_FRAME_SIZE, PoseSequence

_JOINT_OFFSET = 5
_COCO_JOINT_COUNT = 17


def read_label_frames(directory: Path, files: FrameFiles, options: PoseReadOptions) -> PoseSequence:
    first_number = min(files[0][0], 1)  # a video's frames are numbered from 1
    indices, lines = [], []
    for number, name in files:
        try:
            text = read_frame_file(directory / name).decode("utf-8-sig")
            # A second run appends its lines to the same files.
            for line in dict.fromkeys(filter(str.strip, text.splitlines())):
                lines.append(np.array(line.split(), np.float32))
                indices.append(number - first_number)
        except ValueError as error:
            raise JoloError(f"{directory / name}: expected only numbers ({error})") from error
    if not lines:
        raise NoPersonError(f"{directory}: no person detected in any frame")
    rows = _extract_joints(directory, lines, options)
    rows[..., 2:] = rows[..., 2:].clip(max=1)  # training labels have visibility flags 0, 1 and 2
    poses = build_sequence(directory, indices, rows, files[-1][0] + 1 - first_number, options)
    return replace(poses, frame_size=NORMALIZED_FRAME_SIZE, omits_empty_frames=True)


def _extract_joints(path: Path, lines: list[np.ndarray], options: PoseReadOptions) -> np.ndarray:
    """Return (detections, joints, 2 or 3).

    A line's length can fit several shapes: 17 x 3 + 1 = 26 x 2. The shape that puts the largest
    fraction of the joints inside their boxes is used.
    """
    lengths = sorted({len(line) for line in lines})
    joint_counts = [len(options.layout.joints)] if options.layout else []
    candidates = []
    for joint_count in dict.fromkeys([*joint_counts, _COCO_JOINT_COUNT]):
        for channel_count in (3, 2):
            end = _JOINT_OFFSET + joint_count * channel_count
            if end <= lengths[0] and all(_is_valid_trailer(line[end:]) for line in lines):
                values = np.array([line[:end] for line in lines])
                rows = values[:, _JOINT_OFFSET:].reshape(len(lines), joint_count, channel_count)
                is_inside = abs(rows[..., :2] - values[:, None, 1:3]) <= values[:, None, 3:5] * 0.6
                is_present = rows[..., :2].any(axis=-1)
                fraction = (is_inside.all(axis=-1) & is_present).sum() / max(is_present.sum(), 1)
                candidates.append((fraction, rows))
    if not candidates:
        raise JoloError(
            f"{path}: lines have {' or '.join(map(str, lengths[:5]))} values; expected a class, a "
            f"box and 2 or 3 values for each of {[*joint_counts, _COCO_JOINT_COUNT][0]} joints. "
            "Use a pose model's labels, and pass --layout for another joint count"
        )
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _is_valid_trailer(values: np.ndarray) -> bool:
    """Whether `values` are an optional confidence and an optional track id."""
    return len(values) < 2 or (len(values) == 2 and values[0] <= 1 and values[1].is_integer())
