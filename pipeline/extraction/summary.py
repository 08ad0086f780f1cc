"""The counts and failures of an extraction, and their report."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.shards.format import ClipMetadata
from pipeline.utils.files import format_csv, write_atomically

MAX_FAILURE_RATE = 0.05  # the fraction of clips that may fail unexpectedly


@dataclass(frozen=True)
class Failure:
    reason: str
    is_expected: bool  # the dataset declares this kind of failure
    is_no_person: bool = False
    is_transient: bool = False  # a source was unreadable, or the worker crashed or timed out


@dataclass
class ExtractionSummary:
    clip_count: int
    failures_path: Path
    up_to_date_count: int = 0
    extracted_counts: Counter[str] = field(default_factory=Counter)  # clips, by modality
    no_video_counts: Counter[str] = field(default_factory=Counter)  # clips, by modality
    failures: dict[tuple[str, str], Failure] = field(default_factory=dict)  # by (modality, clip id)
    failed_clips: dict[str, ClipMetadata] = field(default_factory=dict)  # that have no skeleton
    no_person_ids: set[str] = field(default_factory=set)  # that still have person-free features
    nvdec_count: int = 0  # clips that NVDEC decoded
    orphaned_ids: list[str] = field(default_factory=list)  # stored clips with missing sources
    rebuilt_shards: list[str] = field(default_factory=list)

    @property
    def failed_ids(self) -> set[str]:
        return {clip_id for _, clip_id in self.failures} - self.no_person_ids

    @property
    def unexpectedly_failed_ids(self) -> set[str]:
        ids = {i for (_, i), failure in self.failures.items() if not failure.is_expected}
        return ids - self.no_person_ids

    @property
    def is_acceptable(self) -> bool:
        return len(self.unexpectedly_failed_ids) <= MAX_FAILURE_RATE * self.clip_count

    def describe(self, pruned: bool) -> str:
        def format_counts(counts: Counter[str]) -> str:
            return ", ".join(f"{count:,} {modality}" for modality, count in sorted(counts.items()))

        failed_count, unexpected_ids = len(self.failed_ids), self.unexpectedly_failed_ids
        expected_count = failed_count - len(unexpected_ids)
        lines = [
            f"{self.clip_count:,} clips",
            f"extracted: {format_counts(self.extracted_counts) or 'nothing'}",
            f"already done: {self.up_to_date_count:,}",
            f"no video: {format_counts(self.no_video_counts) or 0}",
            f"failed: {failed_count:,}"
            + (f" ({expected_count:,} expected for this dataset)" if expected_count else "")
            + (f", listed in {self.failures_path}" if failed_count else ""),
        ]
        reasons = {clip_id: failure.reason for (_, clip_id), failure in self.failures.items()}
        lines += [f"  {clip_id}: {reasons[clip_id]}" for clip_id in sorted(unexpected_ids)[:3]]
        if self.no_person_ids:
            lines.append(
                f"no person, so appearance only: {len(self.no_person_ids):,}, "
                f"listed in {self.failures_path}"
            )
        if self.nvdec_count:
            lines.append(f"decoded on NVDEC: {self.nvdec_count:,}")
        if orphan_count := len(self.orphaned_ids):
            action = "deleted" if pruned else "kept; --prune deletes them"
            examples = ", ".join(self.orphaned_ids[:3]) + ", ..." * (orphan_count > 3)
            lines.append(f"missing sources: {orphan_count:,} ({examples}), {action}")
        if self.rebuilt_shards:
            lines.append(f"corrupt and rebuilt: {', '.join(self.rebuilt_shards)}")
        return "\n  ".join(lines)


def write_failures(summary: ExtractionSummary) -> None:
    """Write one CSV row per clip and failure reason."""
    failed_modalities: dict[tuple[str, Failure], list[str]] = {}
    for (modality, clip_id), failure in summary.failures.items():
        failed_modalities.setdefault((clip_id, failure), []).append(modality)
    rows = sorted(
        (clip_id, failure.reason, " ".join(modalities), "yes" if failure.is_expected else "no")
        for (clip_id, failure), modalities in failed_modalities.items()
    )
    header = ("clip", "reason", "modalities", "declared")
    write_atomically(summary.failures_path, format_csv([header, *rows]))
