"""pyskl and mmaction2 annotation pickles, which contain the poses of multiple clips."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from pipeline.errors import JoloError
from pipeline.poses.formats.detections import build_sequence
from pipeline.poses.formats.options import PoseReadOptions, resolve_layout
from pipeline.poses.formats.restricted_pickle import load_restricted_pickle
from pipeline.poses.sequence import PoseSequence, require_pose_shape
from pipeline.utils import limits
from pipeline.utils.files import VIDEO_SUFFIXES


@dataclass(frozen=True)
class Annotations:
    clips: dict[str, dict[str, Any]]  # clip name -> annotation
    splits: dict[str, list[str]]  # key such as `xsub_train` -> clip names

    def find_clips(self, name: str) -> list[str]:
        """Return the keys that match `name` in full or by base name. A single clip matches any."""
        if name in self.clips:
            return [name]
        return list(self.clips) if len(self.clips) == 1 else self._keys_by_base_name.get(name, [])

    @cached_property
    def _keys_by_base_name(self) -> dict[str, list[str]]:
        keys: dict[str, list[str]] = {}
        for key in self.clips:
            keys.setdefault(key.rpartition("/")[2], []).append(key)
        return keys


def load_annotations(path: Path) -> Annotations:
    stat = path.stat()
    limits.require_within_limit(path, "bytes", stat.st_size, limits.MAX_POSE_FILE_BYTES)
    return _load_cached(path, stat.st_mtime_ns)


@lru_cache(maxsize=1)
def _load_cached(path: Path, mtime_ns: int) -> Annotations:
    """`mtime_ns` is only part of the cache key."""
    content = load_restricted_pickle(path)
    try:
        if isinstance(content, list):
            content = {"annotations": content}
        entries = content.get("annotations", [content])
        clips = {_to_clip_name(clip.get("filename") or clip["frame_dir"]): clip for clip in entries}
        split_lists = content.get("split", {})
        splits = {key: list(map(_to_clip_name, names)) for key, names in split_lists.items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise JoloError(f"{path}: not a pyskl or mmaction2 annotation file ({error!r})") from error
    return Annotations(clips, splits)


def _to_clip_name(name: str) -> str:
    path = PurePosixPath(name)
    return str(path.with_suffix("")) if path.suffix.lower() in VIDEO_SUFFIXES else str(name)


def read_annotation_poses(path: Path, options: PoseReadOptions) -> PoseSequence:
    annotations = load_annotations(path)
    clips, names = annotations.clips, annotations.find_clips(options.name)
    if len(names) != 1:
        raise JoloError(
            f"{path}: {len(names)} of {len(clips)} clips are named {options.name!r}; expected 1"
        )
    clip = clips[names[0]]
    if "keypoint" not in clip and "raw_file" in clip:
        raise JoloError(
            f"{path}: the joints of {names[0]!r} are in another file, {clip['raw_file']}. "
            "Copy them to the annotation's `keypoint`"
        )
    if "frame_inds" in clip and np.ndim(clip["keypoint"]) == 3:
        return _decompress_poses(path, clip, options)
    joints = np.array(clip["keypoint"], np.float32)  # (persons, frames, joints, coordinates)
    if joints.ndim != 4 or joints.shape[3] not in (2, 3):
        raise ValueError(f"expected (persons, frames, joints, 2 or 3), got {joints.shape}")
    joints = np.ascontiguousarray(joints.swapaxes(0, 1))
    require_pose_shape(path, joints.shape)
    if joints.shape[3] == 3 and "img_shape" not in clip:
        layout = resolve_layout(path, joints.shape[2], options, {25: "kinect25"})
        return PoseSequence(layout, keypoints_3d=joints)
    scores = joints[..., 2] if joints.shape[3] == 3 else None
    if "keypoint_score" in clip:
        scores = np.array(clip["keypoint_score"], np.float32).swapaxes(0, 1)
        if scores.shape != joints.shape[:3]:
            raise ValueError(f"expected scores of shape {joints.shape[:3]}, got {scores.shape}")
    layout = resolve_layout(path, joints.shape[2], options)
    frame_size = _get_frame_size(clip)
    return PoseSequence(layout, keypoints=joints[..., :2], scores=scores, frame_size=frame_size)


def _decompress_poses(path: Path, clip: dict[str, Any], options: PoseReadOptions) -> PoseSequence:
    """Read pyskl's compressed form: a row per detection, and its frame index in `frame_inds`."""
    rows, indices = np.array(clip["keypoint"], np.float32), np.array(clip["frame_inds"], np.int64)
    if rows.shape[2] not in (2, 3) or indices.shape != rows.shape[:1]:
        raise ValueError(
            f"expected keypoint of shape ({indices.size}, joints, 3), got {rows.shape}"
        )
    if "anno_inds" in clip:  # selects the detections that perform the action
        selection = np.asarray(clip["anno_inds"])
        rows, indices = rows[selection], indices[selection]
    poses = build_sequence(path, indices, rows, int(clip["total_frames"]), options)
    return replace(poses, frame_size=_get_frame_size(clip))


def _get_frame_size(clip: dict[str, Any]) -> tuple[int, int] | None:
    if "img_shape" not in clip:
        return None
    height, width = np.asarray(clip["img_shape"])[:2]
    return int(width), int(height)
