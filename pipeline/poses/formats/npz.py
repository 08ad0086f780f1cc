"""JOLO's native `.npz` pose format."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import JoloError
from pipeline.poses.formats.options import PoseReadOptions, resolve_layout
from pipeline.poses.layouts import LAYOUTS, Layout
from pipeline.poses.sequence import PoseSequence, require_pose_shape
from pipeline.utils import limits
from pipeline.utils.files import create_atomic_path

_TRAILING_SHAPES = {"keypoints": (2,), "keypoints_3d": (3,), "scores": ()}


def read_npz_poses(path: Path, options: PoseReadOptions) -> PoseSequence:
    with zipfile.ZipFile(path) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
    limits.require_within_limit(path, "uncompressed bytes", byte_count, limits.MAX_POSE_FILE_BYTES)
    with np.load(path, allow_pickle=False) as file:
        arrays = {key: np.asarray(file[key], np.float32) for key in _TRAILING_SHAPES if key in file}
        name = np.asarray(file["layout"]).astype(str).item() if "layout" in file else None
        size = file["frame_size"].astype(int).tolist() if "frame_size" in file else None
    positions = arrays["keypoints_3d" if "keypoints_3d" in arrays else "keypoints"]
    for key, array in arrays.items():
        if positions.ndim != 4 or array.shape != positions.shape[:3] + _TRAILING_SHAPES[key]:
            axes = ", ".join(["frames", "persons", "joints", *map(str, _TRAILING_SHAPES[key])])
            raise JoloError(f"{path}: expected `{key}` of shape ({axes}), got {array.shape}")
    require_pose_shape(path, positions.shape)
    if size is not None and (len(size) != 2 or min(size) < 1):
        raise JoloError(f"{path}: expected `frame_size` to be (width, height), got {size}")
    return PoseSequence(
        _resolve_named_layout(path, name, positions.shape[2], options),
        keypoints=arrays.get("keypoints"),
        keypoints_3d=arrays.get("keypoints_3d"),
        scores=arrays.get("scores"),
        frame_size=(size[0], size[1]) if size else None,
    )


def _resolve_named_layout(
    path: Path, name: str | None, joint_count: int, options: PoseReadOptions
) -> Layout:
    if name is None:
        return resolve_layout(path, joint_count, options)
    custom = options.layout if options.layout and options.layout.name not in LAYOUTS else None
    layout = LAYOUTS.get(name.strip().lower(), custom)
    if layout is None:
        raise JoloError(
            f"{path}: unknown layout {name!r}. Use one of {', '.join(LAYOUTS)}, "
            "or pass --layout with a layout file"
        )
    if len(layout.joints) != joint_count:
        raise JoloError(f"{path}: {joint_count} joints, but {layout.name} has {len(layout.joints)}")
    return layout


def write_npz_poses(path: Path, poses: PoseSequence, **metadata: str) -> None:
    arrays = {name: getattr(poses, name) for name in (*_TRAILING_SHAPES, "frame_size")}
    present: Any = {name: array for name, array in (arrays | metadata).items() if array is not None}
    with create_atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, layout=poses.layout.name, **present)
