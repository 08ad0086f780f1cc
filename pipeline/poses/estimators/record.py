"""The estimator and the video content that a file of estimated poses records."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from zipfile import BadZipFile

import numpy as np

from pipeline.errors import JoloError
from pipeline.poses.estimators import get_estimator
from pipeline.utils.digests import hash_file

if TYPE_CHECKING:
    pass

_READ_ERRORS = (OSError, ValueError, KeyError, EOFError, TypeError, BadZipFile)


class EstimationRecord(NamedTuple):
    estimator: str  # PoseEstimator.identity
    video_digest: str


def create_estimation_record(video_path: Path, estimator_name: str) -> EstimationRecord:
    return EstimationRecord(get_estimator(estimator_name).identity, f"{hash_file(video_path):016x}")


def read_estimation_record(path: Path) -> EstimationRecord | None:
    """Return None unless `path` is a readable file that an estimator wrote."""
    if path.suffix == ".npz":
        with suppress(*_READ_ERRORS), np.load(path, allow_pickle=False) as file:
            return EstimationRecord(*(str(file[key]) for key in EstimationRecord._fields))
    return None


def require_current_poses(pose_path: Path, video_path: Path) -> None:
    record = read_estimation_record(pose_path)
    if record and record.video_digest != f"{hash_file(video_path):016x}":
        raise JoloError(
            f"{pose_path}: estimated from a video with other content than {video_path}. "
            "Run `pose` again, or delete the pose file"
        )
