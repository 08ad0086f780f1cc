"""NTU RGB+D's `.skeleton` text files."""

from codecs import BOM_UTF8
from pathlib import Path

import numpy as np

from pipeline.errors import JoloError
from pipeline.poses.formats.options import PoseReadOptions
from pipeline.poses.layouts import LAYOUTS
from pipeline.poses.sequence import PoseSequence, group_detections_by_frame
from pipeline.utils import limits
from pipeline.utils.numeric_lines import NumericLines

_JOINT_COUNT = 25
# xyz, depth xy and color xy. The last column is read only to detect a truncated line.
_COLUMNS = (0, 1, 2, 3, 4, 5, 6, 11)


def read_ntu_skeleton(path: Path, options: PoseReadOptions) -> PoseSequence:
    lines = NumericLines(path.read_bytes().removeprefix(BOM_UTF8), max(_COLUMNS) + 1)
    frame_count = int(lines[0])
    limits.require_within_limit(path, "frames", frame_count, limits.MAX_FRAME_COUNT)
    frame_indices: list[int] = []
    body_ids: list[int] = []
    first_joint_lines: list[int] = []
    body_indices: dict[str, int] = {}  # the file's 17-digit ids exceed float64 precision
    cursor = 1
    for frame in range(frame_count):
        try:
            body_count = int(lines[cursor])
            limits.require_within_limit(path, "persons", body_count, limits.MAX_PERSONS_PER_FRAME)
            cursor += 1
            for _ in range(body_count):
                if int(lines[cursor + 1]) != _JOINT_COUNT:
                    raise ValueError(f"expected {_JOINT_COUNT} joints, got {lines[cursor + 1]}")
                frame_indices.append(frame)
                body_id = lines[cursor].split(None, 1)[0]
                body_ids.append(body_indices.setdefault(body_id, len(body_indices)))
                first_joint_lines.append(cursor + 2)
                cursor += 2 + _JOINT_COUNT
                if cursor > len(lines):
                    raise IndexError
        except IndexError:
            raise JoloError(f"{path}: truncated in frame {frame + 1} of {frame_count}") from None
        except ValueError as error:
            raise JoloError(f"{path}: corrupt in frame {frame + 1}: {error}") from error
    if cursor < len(lines):
        raise JoloError(f"{path}: trailing data after the {frame_count} declared frames")

    joint_lines = np.array(first_joint_lines, np.int64)[:, None] + np.arange(_JOINT_COUNT)
    rows = lines.read_columns(joint_lines.ravel(), _COLUMNS)
    bodies = rows.reshape(-1, _JOINT_COUNT, len(_COLUMNS))
    indices, ids = np.array(frame_indices, np.int64), np.array(body_ids, np.int32)
    joints = group_detections_by_frame(path, indices, bodies, frame_count)
    return PoseSequence(
        LAYOUTS["kinect25"],
        keypoints_3d=joints[..., :3].copy(),
        depth_keypoints=joints[..., 3:5].copy(),
        keypoints=joints[..., 5:7].copy(),
        body_ids=group_detections_by_frame(path, indices, ids, frame_count, fill=-1),
        frame_size=(1920, 1080),
    )
