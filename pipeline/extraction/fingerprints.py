"""What each modality of a clip is computed from, and digests of those sources."""

from collections.abc import Callable
from pathlib import Path

from pipeline.config import COLOR_MODALITIES, SKELETON, FeatureConfig
from pipeline.datasets.types import Clip, ClipSources
from pipeline.poses.estimators import get_estimator
from pipeline.poses.estimators.record import read_estimation_record
from pipeline.utils.digests import get_file_signature, hash_values, try_hash_file


def get_frame_source_path(
    sources: ClipSources, modality: str, settings: FeatureConfig
) -> str | None:
    return sources.depth if settings.reads_depth(modality) else sources.video


def get_estimator_identity(sources: ClipSources, settings: FeatureConfig) -> str:
    """Return the estimator of the poses, also if `pose` wrote them; "" for the user's poses."""
    if sources.estimate_poses:
        return get_estimator(settings.estimator).identity
    record = read_estimation_record(Path(sources.poses or ""))
    return record.estimator if record else ""


def skeleton_uses_video(clip: Clip, settings: FeatureConfig) -> bool:
    """A skeleton takes its frame size and times from the video, unless the dataset fixes them."""
    has_range = bool(clip.time_range.start or clip.time_range.end or clip.time_range.box)
    return (settings.dimensions == 2 and not settings.skeleton_size) or has_range


def compute_fingerprint(
    clip: Clip, modality: str, settings: FeatureConfig, describe_file: Callable[[str], object]
) -> int | None:
    """Hash `describe_file` of each source. Return None if it is None for a required source."""
    sources = clip.sources
    poses = sources.video if sources.estimate_poses else sources.poses
    if modality == SKELETON:
        paths = [poses, sources.video if skeleton_uses_video(clip, settings) else None]
    else:
        has_anchor_file = settings.anchor_poses and modality in COLOR_MODALITIES
        anchors = sources.anchors if has_anchor_file else poses
        paths = [anchors, get_frame_source_path(sources, modality, settings)]
    pose_description, frame_description = (path and describe_file(path) for path in paths)
    if pose_description is None or (frame_description is None and modality != SKELETON):
        return None
    time_range = (float(clip.time_range.start), clip.time_range.end and float(clip.time_range.end))
    estimator = sources.estimate_poses and get_estimator_identity(sources, settings)
    person = filter(None, (clip.time_range.track_ids, clip.time_range.box))
    return hash_values(pose_description, frame_description, time_range, estimator, *person)


def compute_content_digest(clip: Clip, modality: str, settings: FeatureConfig) -> int:
    """Return 0 if a required source is unreadable."""
    return compute_fingerprint(clip, modality, settings, try_hash_file) or 0


def has_format_1_estimate(clip: Clip, fingerprint: int) -> bool:
    """Whether a format 1 skeleton, which names no estimator, was estimated from `clip`'s video."""
    path = Path(clip.sources.video or "")
    if not get_file_signature(path):
        return False
    stats = [member.stat() for member in (path.glob("[!.]*") if path.is_dir() else [path])]
    signature = f"{len(stats)}:{sum(s.st_size + s.st_mtime_ns for s in stats)}"
    if not path.is_dir():
        signature = f"{stats[0].st_size}@{stats[0].st_mtime_ns}"
    time_range = (clip.time_range.start, clip.time_range.end)
    return fingerprint == hash_values(signature, time_range, signature)
