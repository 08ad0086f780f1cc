"""Cache of estimated poses, keyed by the estimator and the content of the video."""

from contextlib import suppress
from typing import TYPE_CHECKING

from pipeline.errors import JoloError
from pipeline.poses.estimators import get_estimator
from pipeline.poses.estimators.record import create_estimation_record
from pipeline.poses.formats.npz import write_npz_poses
from pipeline.poses.formats.reader import read_poses
from pipeline.poses.sequence import PoseSequence
from pipeline.utils.digests import hash_values
from pipeline.utils.files import get_cache_directory

if TYPE_CHECKING:
    from pipeline.video.frame import VideoDecoder


def load_or_estimate_poses(video: "VideoDecoder", estimator_name: str) -> PoseSequence:
    record = create_estimation_record(video.path, estimator_name)
    path = get_cache_directory() / "poses" / f"{hash_values(*record):016x}.npz"
    with suppress(JoloError):  # a missing or corrupt entry is computed again
        return read_poses(path)
    write_npz_poses(path, get_estimator(estimator_name).estimate_poses(video), **record._asdict())
    return read_poses(path)
