"""Batch pose estimation, which writes one pose file per video."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pipeline.datasets.pose_sources import find_sidecar_poses
from pipeline.errors import JoloError
from pipeline.poses.estimators import get_estimator
from pipeline.poses.estimators.cache import load_or_estimate_poses
from pipeline.poses.estimators.record import create_estimation_record, read_estimation_record
from pipeline.poses.formats import npz
from pipeline.utils.files import walk_directory
from pipeline.utils.process_pool import WorkerPool, count_usable_cores
from pipeline.video.decoders import open_video
from pipeline.video.file_type import is_video_file


def _write_pose_file(job: tuple[Path, Path, str]) -> str:
    video, pose_path, estimator_name = job
    record = create_estimation_record(video, estimator_name)
    if read_estimation_record(pose_path) == record:
        return "up to date"
    poses = load_or_estimate_poses(open_video(video), estimator_name)
    npz.write_npz_poses(pose_path, poses, **record._asdict())
    has_person = (~np.isnan(poses.positions)).any(axis=(1, 2, 3))
    return f"person detected in {has_person.sum()} of {len(has_person)} frames"


def write_pose_files(
    paths: Sequence[Path], output_path: Path | None, estimator_name: str, worker_count: int | None
) -> Iterator[tuple[Path, str | JoloError]]:
    """Yield each pose file's path with its status or error.

    Outdated estimates are replaced. The user's own poses are neither replaced nor shadowed.
    """
    videos: dict[Path, Path] = {}  # by pose file path
    for path in paths:
        nested_videos = [
            Path(directory, name)
            for directory, _, names in walk_directory(path)
            for name in names
            if is_video_file(Path(directory, name))
        ]
        root = path if nested_videos else path.parent
        for video in nested_videos or [path]:  # a directory with no videos is an image sequence
            base = output_path / video.relative_to(root) if output_path else video
            target = base.with_name(f"{base.name if video.is_dir() else base.stem}.npz")
            target = output_path if output_path and output_path.suffix == ".npz" else target
            if videos.setdefault(target, video) != video:
                raise JoloError(f"{target}: is the output of both {videos[target]} and {video}")
    jobs = []
    for target, video in videos.items():
        sidecar = find_sidecar_poses(str(video)) if target.parent == video.parent else None
        existing_paths = [path for path in map(Path, [sidecar or target, target]) if path.exists()]
        if own_path := next((p for p in existing_paths if not read_estimation_record(p)), None):
            yield own_path, "already exists"
        else:
            jobs.append((video, target, estimator_name))
    if jobs:
        _ = get_estimator(estimator_name).identity  # downloads once, before the workers start
        worker_count = min(worker_count or count_usable_cores(), len(jobs))
        with WorkerPool(_write_pose_file, worker_count) as pool:
            for completed in pool.map_unordered(jobs):
                yield from ((target, status) for (_, target, _), status in completed)
