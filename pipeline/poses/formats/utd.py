"""UTD-MHAD's skeleton `.mat` files."""

from pathlib import Path

import numpy as np

from pipeline.poses.formats.options import PoseReadOptions
from pipeline.poses.layouts import LAYOUTS
from pipeline.poses.sequence import PoseSequence
from pipeline.utils.matlab import read_matlab_array

_FOCAL_LENGTH = 285.63  # Kinect v1's depth camera at 320x240
_DEPTH_LAG_FRAMES = 2  # depth frame t shows skeleton frame t - 2


def read_utd_skeleton(path: Path, options: PoseReadOptions) -> PoseSequence:
    joints = read_matlab_array(path, "d_skel")  # (joints, xyz, frames)
    if joints.shape[:2] != (20, 3):
        raise ValueError(f"expected d_skel of shape (20, 3, frames), got {joints.shape}")
    joints = np.ascontiguousarray(joints.transpose(2, 0, 1)[:, None], np.float32)
    with np.errstate(divide="ignore", invalid="ignore"):
        projected = (160, 120) + joints[..., :2] / joints[..., 2:] * (_FOCAL_LENGTH, -_FOCAL_LENGTH)
    depth_keypoints = np.full(projected.shape, np.nan, np.float32)
    depth_keypoints[_DEPTH_LAG_FRAMES:] = projected[:-_DEPTH_LAG_FRAMES]
    layout = LAYOUTS["kinect20-utd"]
    return PoseSequence(layout, keypoints_3d=joints, depth_keypoints=depth_keypoints)
