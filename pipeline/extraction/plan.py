"""Planning: compare the sources with those of the stored features, and list the jobs to run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from pipeline.config import SKELETON, FeatureConfig
from pipeline.datasets.types import Clip, ClipSources
from pipeline.errors import JoloError
from pipeline.extraction.fingerprints import (
    compute_content_digest,
    compute_fingerprint,
    get_estimator_identity,
    has_format_1_estimate,
)
from pipeline.shards.format import FAILURE, ClipMetadata, Recording
from pipeline.shards.writer import ShardWriter
from pipeline.utils.digests import get_file_signature


@dataclass(frozen=True, slots=True)
class Task:
    clip: Clip
    modalities: tuple[str, ...]
    fingerprints: tuple[int, ...]  # one per modality


@dataclass(frozen=True)
class TaskResult:
    """Each of a task's modalities is in `arrays` or in `errors`."""

    arrays: dict[str, np.ndarray]
    errors: dict[str, JoloError]
    content_digests: dict[str, int] = field(default_factory=dict)
    frame_size: tuple[int, int] = (0, 0)
    recording: Recording = Recording()
    estimator: str = ""


Job = list[Task]  # the clips of one video, sorted by start time, so that it is decoded once


@dataclass
class Plan:
    jobs: list[Job] = field(default_factory=list)
    up_to_date_count: int = 0
    excluded_clips: list[Clip] = field(default_factory=list)
    no_video_counts: Counter[str] = field(default_factory=Counter)  # clips, by modality
    # The stored (modality, clip id) keys whose source files are missing.
    orphaned_keys: set[tuple[str, str]] = field(default_factory=set)
    # Pending keys whose features may be current: of format 1, or with unreadable sources.
    unverified_keys: set[tuple[str, str]] = field(default_factory=set)


def set_annotations(metadata: ClipMetadata, clip: Clip) -> ClipMetadata:
    return replace(metadata, label=clip.label, subject=clip.subject, splits=clip.splits)


def _has_lost_pose_file(clip: Clip, skeleton: ClipMetadata, settings: FeatureConfig) -> bool:
    """Whether `skeleton` is from the user's pose file, but `clip` now has estimated poses."""
    if skeleton.estimator or not get_estimator_identity(clip.sources, settings):
        return False
    return bool(skeleton.content) or not has_format_1_estimate(clip, skeleton.source)


def build_plan(
    clips: Sequence[Clip],
    modalities: Sequence[str],
    settings: FeatureConfig,
    writer: ShardWriter,
    prune: bool,
) -> Plan:
    """Plan `modalities` and those already stored. Changed annotations go to `writer` directly."""
    plan, get_signature = Plan(), lru_cache(maxsize=8)(get_file_signature)
    jobs: dict[ClipSources, Job] = {}
    for clip in clips:
        if clip.exclusion_reason:
            plan.excluded_clips.append(clip)
            continue
        stored, sources = writer.get_metadata_by_modality(clip.id), clip.sources
        stored.pop(FAILURE, None)
        skeleton = stored.get(SKELETON)
        has_video = bool(sources.video and get_signature(sources.video))
        current = {
            modality: fingerprint
            for modality in dict.fromkeys([SKELETON, *modalities, *stored])
            if (fingerprint := compute_fingerprint(clip, modality, settings, get_signature))
        }
        is_changed = skeleton and skeleton.source != current.get(SKELETON) and not prune
        if SKELETON not in current or (
            skeleton and is_changed and _has_lost_pose_file(clip, skeleton, settings)
        ):
            current = {}
        orphaned = stored.keys() - current.keys()
        if skeleton and skeleton.recording.video and not has_video and not prune:
            orphaned.add(SKELETON)  # its frame size and times are the video's
        plan.orphaned_keys.update((modality, clip.id) for modality in orphaned)
        if current:
            plan.no_video_counts.update(set(modalities) - current.keys() - orphaned)
        pending = {}
        for modality, fingerprint in current.items():
            is_current = modality in stored and _is_current(
                stored[modality], fingerprint, clip, modality, settings
            )
            if not is_current:
                pending[modality] = fingerprint
            if is_current is None:
                plan.unverified_keys.add((modality, clip.id))
        if orphaned and skeleton and not prune:
            pending.pop(SKELETON, None)  # it must stay consistent with the retained features
        if not current and (prune or not stored):
            pending = {SKELETON: 0}  # the worker reports the missing file
        if skeleton and SKELETON not in pending and set_annotations(skeleton, clip) != skeleton:
            writer.update_metadata(set_annotations(skeleton, clip))
        if not pending:
            plan.up_to_date_count += 1
            continue
        if sources.video and not sources.estimate_poses and not has_video:
            clip = replace(clip, sources=replace(sources, video=None))
        jobs.setdefault(sources, []).append(Task(clip, tuple(pending), tuple(pending.values())))
    plan.jobs = [sorted(job, key=lambda task: task.clip.time_range.start) for job in jobs.values()]
    return plan


def _is_current(
    stored: ClipMetadata,
    fingerprint: int,
    clip: Clip,
    modality: str,
    settings: FeatureConfig,
) -> bool | None:
    """Return None if unknown. Reads the sources only if their signatures differ, as in a copy."""
    if not stored.content or stored.source == fingerprint:
        return True if stored.content else None
    digest = compute_content_digest(clip, modality, settings)
    return stored.content == digest if digest else None
