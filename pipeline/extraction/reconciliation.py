"""The last step of an extraction: which stored rows remain, given its results."""

import numpy as np

from pipeline.config import SKELETON
from pipeline.datasets.types import Dataset
from pipeline.extraction.plan import Plan
from pipeline.extraction.summary import ExtractionSummary
from pipeline.shards.format import FAILURE, find_superseded_ids
from pipeline.shards.writer import ShardWriter


def finish_shards(
    dataset: Dataset, plan: Plan, writer: ShardWriter, summary: ExtractionSummary, prune: bool
) -> None:
    """Store the failed clips, so that accuracy counts them. Delete what is outdated."""
    # A failed key may have features of an older version of its source, which are outdated.
    failed_keys = {
        key
        for key, failure in summary.failures.items()
        if not (failure.is_transient and key in plan.unverified_keys)
    }
    failed_clips = {
        i: row for i, row in summary.failed_clips.items() if (SKELETON, i) in failed_keys
    }
    for clip_id, metadata in failed_clips.items():
        reason = summary.failures[SKELETON, clip_id].reason.encode(errors="backslashreplace")
        writer.add(FAILURE, metadata, np.frombuffer(reason, np.uint8), [])
    writer.flush()
    unlisted_ids = writer.list_ids() - {clip.id for clip in dataset.clips}
    rows = map(writer.get_annotations, writer.list_ids() if unlisted_ids else ())
    superseded_ids = find_superseded_ids(
        {row.id: row.recording for row in rows if row}, unlisted_ids
    )
    orphaned_keys = plan.orphaned_keys | writer.list_keys(unlisted_ids - superseded_ids)
    summary.orphaned_ids = sorted({i for modality, i in orphaned_keys if modality != FAILURE})
    deleted_keys = writer.list_keys([*superseded_ids, *(clip.id for clip in plan.excluded_clips)])
    deleted_keys |= failed_keys | (orphaned_keys if prune else set())
    retained_keys = writer.list_keys(writer.list_ids()) - deleted_keys
    featured_ids = {clip_id for modality, clip_id in retained_keys if modality != FAILURE}
    extracted_ids = {task.clip.id for job in plan.jobs for task in job}
    for modality, clip_id in retained_keys:
        is_resolved = (SKELETON, clip_id) in retained_keys or clip_id in extracted_ids
        is_forgotten = clip_id in unlisted_ids and clip_id not in featured_ids
        if modality == FAILURE and clip_id not in failed_clips and (is_resolved or is_forgotten):
            deleted_keys.add((modality, clip_id))
    summary.no_person_ids = {
        clip_id
        for (modality, clip_id), failure in summary.failures.items()
        if modality == SKELETON and failure.is_no_person and clip_id in featured_ids
    }
    writer.finish(deleted_keys, unlisted_ids & featured_ids)
