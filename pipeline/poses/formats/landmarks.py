"""Arrays of MediaPipe landmarks, or of other joints, as scripts save them with `np.save`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.errors import JoloError
from pipeline.poses.formats.options import PoseReadOptions, resolve_layout
from pipeline.poses.layouts import LAYOUTS, Layout
from pipeline.poses.sequence import NORMALIZED_FRAME_SIZE, PoseSequence, require_pose_shape

_MEDIAPIPE = LAYOUTS["mediapipe33"]
_HIP_INDICES = [_MEDIAPIPE.joints.index(name) for name in ("left_hip", "right_hip")]
# MediaPipe Holistic, flattened: 33 x 4 pose values, then the hands, or the face and the hands.
_HOLISTIC_WIDTHS = (258, 1662)
_MAX_SCORE = 1.5  # heatmap peaks can exceed 1


def read_npy_poses(path: Path, options: PoseReadOptions) -> PoseSequence:
    # Mapping rejects object arrays, and a header whose shape exceeds the file, before allocating.
    array: np.ndarray = np.lib.format.open_memmap(path, "r")
    shape = array.shape
    if array.ndim == 2:
        array = array[:, : 33 * 4] if shape[1] in _HOLISTIC_WIDTHS else array
        for joint_count in (33, len((options.layout or _MEDIAPIPE).joints)):
            if array.ndim == 2 and array.shape[1] / joint_count in (2, 3, 4, 5):
                array = array.reshape(len(array), joint_count, -1)
    array = array[:, None] if array.ndim == 3 else array
    if array.ndim != 4 or array.shape[3] not in (2, 3, 4, 5) or not array.size:
        raise JoloError(
            f"{path}: shape {shape}; expected (frames, [persons,] joints, 2 to 5), or (frames, "
            "33 x 2 to 5) if flattened. Reshape it, or rename it if it is not a pose file"
        )
    require_pose_shape(path, array.shape)
    layout = resolve_layout(path, array.shape[2], options)
    values = np.array(array, np.float32)
    # The channels are x, y, z, visibility and presence. A third and last one is z if it is signed.
    score_index = min(values.shape[3], 4) - 1
    scores = values[..., score_index] if score_index > 1 else None
    if scores is not None and ((scores < 0) | (scores > _MAX_SCORE)).any():
        if score_index == 3 or layout != _MEDIAPIPE:
            raise JoloError(
                f"{path}: channel {score_index} ranges from {np.nanmin(scores):.3g} to "
                f"{np.nanmax(scores):.3g}; expected scores in [0, 1]. Save 3D poses as "
                "`keypoints_3d` in an .npz file"
            )
        scores = None
    has_z = score_index == 3 or (score_index == 2 and scores is None)
    return build_landmark_sequence(layout, values[..., : 2 + has_z], scores)


def build_landmark_sequence(
    layout: Layout, positions: np.ndarray, scores: np.ndarray | None
) -> PoseSequence:
    """Infer the units of `positions`, (frames, persons, joints, xy or xyz).

    MediaPipe's world landmarks are 3D and centered on the hips. Its image landmarks are normalized,
    and their z is a relative depth, which is dropped.
    """
    poses = PoseSequence(layout, keypoints=positions[..., :2], scores=scores)
    if layout != _MEDIAPIPE:
        return poses
    detections = positions[np.nan_to_num(positions).any(axis=(2, 3))][..., :2]
    detections = np.nan_to_num(detections, posinf=0, neginf=0).astype(float)
    if not len(detections):
        return poses
    is_centered = np.median(abs(detections[:, _HIP_INDICES].mean(axis=1))) < 0.02
    if positions.shape[3] == 3 and is_centered and (detections < 0).mean() > 0.2:
        return PoseSequence(layout, keypoints_3d=positions, scores=scores)
    is_normalized = np.median(abs(detections[detections != 0])) <= 2 if detections.any() else False
    return replace(poses, frame_size=NORMALIZED_FRAME_SIZE if is_normalized else None)
