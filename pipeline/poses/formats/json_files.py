"""JSON: OpenPose, Pose2Sim, AlphaPose, COCO results, MMPose, Kinetics-Skeleton and NW-UCLA."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import JoloError
from pipeline.poses.formats.detections import build_sequence, stack_detections
from pipeline.poses.formats.frame_files import FrameFiles, read_frame_file
from pipeline.poses.formats.options import LAYOUTS_BY_JOINT_COUNT, PoseReadOptions
from pipeline.poses.layouts import LAYOUTS
from pipeline.poses.sequence import NORMALIZED_FRAME_SIZE, PoseSequence, require_pose_shape

_OPENPOSE_LAYOUTS = LAYOUTS_BY_JOINT_COUNT | {25: "body25"}


def read_json_poses(path: Path, options: PoseReadOptions) -> PoseSequence:
    content = json.loads(path.read_bytes())
    if isinstance(content, list):
        if not content or "image_id" in content[0]:
            return _parse_coco_results(path, content, options)
        content = {"instance_info": content}
    if "instance_info" in content:
        return _parse_mmpose(path, content, options)
    if "data" in content:
        return _parse_kinetics(path, content["data"], options)
    if "skeletons" in content:
        return _parse_ucla(path, content["skeletons"])
    if "people" in content or "bodies" in content:
        raise JoloError(f"{path}: a single frame of OpenPose output. Pass its directory instead")
    if all(isinstance(v, dict) and v.keys() & {"people", "bodies"} for v in content.values()):
        frames = [(_parse_frame_number(path, k), _list_persons(v)) for k, v in content.items()]
        return _build_from_frames(path, frames, options, omits_empty_frames=True)
    raise JoloError(
        f"{path}: expected AlphaPose, COCO result, MMPose or Kinetics-Skeleton JSON, got the keys "
        f"{', '.join(list(content)[:5])}. If it is not a pose file, rename it"
    )


def read_json_frames(directory: Path, files: FrameFiles, options: PoseReadOptions) -> PoseSequence:
    """Read the per-frame files of OpenPose, Pose2Sim, AlphaPose (sep-json) or MMPose."""
    frames, is_alphapose = [], False
    for number, name in files:
        try:
            content = json.loads(read_frame_file(directory / name))
            frames.append((number, _list_persons(content)))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            message = f"{directory / name}: truncated or malformed per-frame pose file ({error!r})"
            raise JoloError(message) from error
        is_alphapose = isinstance(content, dict) and "AlphaPose" in str(content.get("version"))
    return _build_from_frames(directory, frames, options, omits_empty_frames=is_alphapose)


def _list_persons(frame: Any) -> list[np.ndarray]:
    """Return a (joints, xy and score) array per person of one frame's entry."""
    if isinstance(frame, list):
        return list(map(_parse_mmpose_instance, frame))
    if "instance_info" in frame:
        return _list_persons(frame["instance_info"])
    if "bodies" in frame:
        persons = [body["joints"] for body in frame["bodies"]]
    else:
        persons = [
            person["pose_keypoints" if "pose_keypoints" in person else "pose_keypoints_2d"]
            for person in frame["people"]
        ]
    return [np.array(values, np.float32).reshape(-1, 3) for values in persons if values]


def _build_from_frames(
    path: Path,
    frames: list[tuple[int, list[np.ndarray]]],  # (frame number, persons)
    options: PoseReadOptions,
    omits_empty_frames: bool = False,
    default_layouts: dict[int, str] = _OPENPOSE_LAYOUTS,
) -> PoseSequence:
    rows = stack_detections(path, [person for _, persons in frames for person in persons], 3)
    numbers = np.array([number for number, _ in frames])
    # Numbers start at 0 or 1. If frames are omitted, only the video's length can tell which.
    if not omits_empty_frames and numbers.min() == 1 and numbers.max() == len(numbers):
        numbers -= 1
    indices = np.repeat(numbers, [len(persons) for _, persons in frames])
    poses = build_sequence(path, indices, rows, int(numbers.max()) + 1, options, default_layouts)
    return replace(poses, omits_empty_frames=omits_empty_frames)


def _parse_mmpose_instance(instance: dict[str, Any]) -> np.ndarray:
    keypoints = np.array(instance["keypoints"], np.float32)
    if keypoints.shape[1:] != (2,):
        raise ValueError(
            f"expected MMPose keypoints of shape (joints, 2), got {keypoints.shape}. "
            "Save 3D poses as `keypoints_3d` in an .npz file"
        )
    return np.column_stack([keypoints, instance.get("keypoint_scores", np.zeros(len(keypoints)))])


def _parse_mmpose(path: Path, content: dict[str, Any], options: PoseReadOptions) -> PoseSequence:
    entries = content["instance_info"]
    if entries and "keypoints" in entries[0]:
        raise JoloError(f"{path}: a single image of MMPose output. Pass its directory instead")
    frames = [(int(entry["frame_id"]), _list_persons(entry["instances"])) for entry in entries]
    # Other skeletons have a built-in layout's joint count too, such as AP-10K's 17 for animals.
    first_joint = content.get("meta_info", {}).get("keypoint_id2name", {}).get("0", "nose")
    if first_joint != "nose" and (not options.layout or options.layout.name in LAYOUTS):
        raise JoloError(
            f"{path}: joint 0 is {first_joint!r}; expected 'nose'. Pass --layout with a layout file"
        )
    return _build_from_frames(path, frames, options, default_layouts=LAYOUTS_BY_JOINT_COUNT)


def _parse_kinetics(path: Path, entries: list[Any], options: PoseReadOptions) -> PoseSequence:
    frame_numbers = [int(entry["frame_index"]) for entry in entries]
    first_number = 0 if 0 in frame_numbers else 1
    person_counts = [len(entry["skeleton"]) for entry in entries]
    persons = [person for entry in entries for person in entry["skeleton"]]
    scores = stack_detections(path, [person["score"] for person in persons], 1)
    keypoints = stack_detections(path, [person["pose"] for person in persons], 2)
    rows = np.concatenate([keypoints, scores], axis=-1)
    indices = np.repeat(frame_numbers, person_counts) - first_number
    frame_count = max(frame_numbers) + 1 - first_number
    poses = build_sequence(path, indices, rows, frame_count, options, _OPENPOSE_LAYOUTS)
    return replace(poses, frame_size=NORMALIZED_FRAME_SIZE, nominal_fps=30)


def _parse_ucla(path: Path, frames: list[Any]) -> PoseSequence:
    joints = np.array(frames, np.float32)[:, None]
    if joints.shape[2:] != (20, 3):
        raise ValueError(f"expected frames of shape (20, 3), got {joints.shape[2:]}")
    require_pose_shape(path, joints.shape)
    return PoseSequence(LAYOUTS["kinect20"], keypoints_3d=joints)


def _parse_coco_results(path: Path, entries: list[Any], options: PoseReadOptions) -> PoseSequence:
    indices = [_parse_frame_number(path, str(entry["image_id"])) for entry in entries]
    rows = stack_detections(path, [entry["keypoints"] for entry in entries], 3)
    poses = build_sequence(path, indices, rows, max(indices) + 1, options)
    return replace(poses, omits_empty_frames=True)


def _parse_frame_number(path: Path, name: str) -> int:
    digits = re.findall(r"\d+", Path(name).stem)
    if not digits:
        raise JoloError(f"{path}: expected a frame number in the name {name!r}")
    return int(digits[-1])
