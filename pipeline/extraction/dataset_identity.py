"""A check of whether stored clips belong to the dataset that is being extracted."""

import os
from contextlib import suppress
from pathlib import Path

from pipeline.config import SKELETON
from pipeline.datasets.types import Dataset
from pipeline.errors import JoloError
from pipeline.extraction.fingerprints import compute_content_digest
from pipeline.shards.partitions import read_manifests
from pipeline.shards.writer import ShardWriter

_SAMPLE_CLIP_COUNT = 32


def identify_root(root: Path) -> str:
    """The inode distinguishes datasets that a container mounts at the same path."""
    return f"{(root if root.is_dir() else root.parent).stat().st_ino}:{os.path.realpath(root)}"


def require_same_dataset(dataset: Dataset, directory: Path, writer: ShardWriter) -> None:
    """Accept another root only if it is a moved or copied one: it has most of the stored clips."""
    with suppress(JoloError):  # the writer replaces a corrupt manifest
        if identify_root(dataset.root) in {manifest.root for manifest in read_manifests(directory)}:
            return
    skeletons = sorted(
        i for modality, i in writer.list_keys(writer.list_ids()) if modality == SKELETON
    )
    sample_ids = skeletons[:: len(skeletons) // _SAMPLE_CLIP_COUNT + 1]
    match_count = 0
    for clip in dataset.clips:
        if clip.id in sample_ids:
            stored = writer.get_metadata_by_modality(clip.id)[SKELETON].content  # 0 in format 1
            match_count += stored in (0, compute_content_digest(clip, SKELETON, dataset.settings))
    if 2 * match_count < len(sample_ids):
        raise JoloError(
            f"{directory}: contains another dataset: {dataset.root} has {match_count} of "
            f"{len(sample_ids)} sampled clips. Use another --out, or --prune to replace them"
        )
