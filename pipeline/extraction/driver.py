"""The extraction driver: plans jobs, runs them, writes shards and reports failures."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pipeline.config import SKELETON
from pipeline.datasets.types import Dataset
from pipeline.errors import JoloError, NoPersonError
from pipeline.extraction.dataset_identity import (
    identify_root,
    require_same_dataset,
)
from pipeline.extraction.local_executor import ExecutionOptions, start_local_executor
from pipeline.extraction.plan import Job, Task, TaskResult, build_plan, set_annotations
from pipeline.extraction.ray_executor import start_ray_executor
from pipeline.extraction.reconciliation import finish_shards
from pipeline.extraction.summary import ExtractionSummary, Failure, write_failures
from pipeline.flow.devices import select_devices
from pipeline.shards.format import ClipMetadata
from pipeline.shards.partitions import Partition
from pipeline.shards.writer import ShardWriter, open_shard_writer
from pipeline.utils.terminal import get_progress_interval

_SKELETON_DETAILS = ("frame_size", "recording", "estimator")


def resolve_modalities(dataset: Dataset, requested: Sequence[str]) -> tuple[str, ...]:
    """Validate `requested` and remove duplicates. The dataset has the default."""
    if unsupported := [modality for modality in requested if modality not in dataset.modalities]:
        raise JoloError(
            f"{dataset.settings.dataset} does not support modality {unsupported[0]}; "
            f"expected one of {', '.join([SKELETON, *dataset.modalities])}"
        )
    defaults = (name for name in dataset.default_modalities if name in dataset.modalities)
    return tuple(dict.fromkeys(requested or defaults))


def extract_dataset(
    dataset: Dataset,
    output_directory: Path,
    *,
    modalities: Sequence[str] = (),
    options: ExecutionOptions = ExecutionOptions(),
    partition: Partition = Partition(),
    limit: int | None = None,
    prune: bool = False,
    ray_address: str | None = None,
) -> ExtractionSummary:
    """Bring `output_directory` up to date with `dataset`. Progress goes to standard error."""
    modalities, settings = resolve_modalities(dataset, modalities), dataset.settings
    if not ray_address:
        select_devices(options.device, settings.flow)  # fails before anything is written
    clips = [clip for clip in dataset.clips[:limit] if partition.contains_clip(clip.id)]
    failures_name = "failures.csv" if partition.count == 1 else f"failures-{partition.name}.csv"
    with open_shard_writer(output_directory, settings, dataset.classes, partition) as writer:
        if not prune:
            require_same_dataset(dataset, output_directory, writer)
        plan = build_plan(clips, modalities, settings, writer, prune)
        writer.begin(identify_root(dataset.root))
        summary = ExtractionSummary(len(clips), output_directory / failures_name)
        summary.up_to_date_count = plan.up_to_date_count
        summary.no_video_counts = plan.no_video_counts
        summary.rebuilt_shards = [path.name for path in writer.corrupt_paths]
        for clip in plan.excluded_clips:
            summary.failures[SKELETON, clip.id] = Failure(clip.exclusion_reason, is_expected=True)
        try:
            if plan.jobs:
                _run_jobs(plan.jobs, dataset, options, ray_address, writer, summary)
        finally:
            write_failures(summary)
        finish_shards(dataset, plan, writer, summary, prune)
    return summary


def _run_jobs(
    jobs: list[Job],
    dataset: Dataset,
    options: ExecutionOptions,
    ray_address: str | None,
    writer: ShardWriter,
    summary: ExtractionSummary,
) -> None:
    settings, clip_count = dataset.settings, sum(map(len, jobs))
    executor_context: Any = (
        start_ray_executor(ray_address, settings, options)
        if ray_address
        else start_local_executor(settings, options, len(jobs))
    )
    with executor_context as executor:
        print(f"Extracting {clip_count:,} clip(s) with {executor.description}", file=sys.stderr)
        interval = get_progress_interval()
        with tqdm(total=clip_count, unit="clip", smoothing=0.02, mininterval=interval) as progress:
            for completed in executor.run(jobs):
                for job, results, made_by in completed:
                    for index, task in enumerate(job):
                        result = (
                            TaskResult({}, dict.fromkeys(task.modalities, results))
                            if isinstance(results, JoloError)
                            else results[index]
                        )
                        _record_result(task, result, made_by, dataset, writer, summary)
                    summary.nvdec_count += len(job) * ("+nvdec" in made_by)
                    progress.update(min(len(job), clip_count - progress.n))
                writer.flush_if_due()


def _record_result(
    task: Task,
    result: TaskResult,
    made_by: str,
    dataset: Dataset,
    writer: ShardWriter,
    summary: ExtractionSummary,
) -> None:
    clip = task.clip
    for modality, fingerprint in zip(task.modalities, task.fingerprints, strict=True):
        metadata = ClipMetadata(
            clip.id, fingerprint, content=result.content_digests.get(modality, 0)
        )
        if modality == SKELETON:
            details: Any = {name: getattr(result, name) for name in _SKELETON_DETAILS}
            metadata = set_annotations(replace(metadata, **details), clip)
            summary.failed_clips.pop(clip.id, None)
        if error := result.errors.get(modality):
            is_expected = isinstance(error, dataset.expected_errors)
            failure = Failure(
                str(error), is_expected, isinstance(error, NoPersonError), not metadata.content
            )
            summary.failures[modality, clip.id] = failure
            if modality == SKELETON and not is_expected:
                summary.failed_clips[clip.id] = metadata
            continue
        writer.add(modality, metadata, result.arrays[modality], [made_by])
        summary.failures.pop((modality, clip.id), None)
        summary.extracted_counts[modality] += 1
