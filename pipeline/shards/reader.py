"""A directory of shards, read as one dataset."""

import csv
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from pipeline.config import SKELETON, FeatureConfig
from pipeline.errors import JoloError
from pipeline.shards.format import (
    FAILURE,
    ClipMetadata,
    Shard,
    decode_stored_array,
    find_superseded_ids,
    list_shard_paths,
    open_shard,
)
from pipeline.shards.partitions import read_manifests, require_complete

ShardIndex = dict[str, dict[str, tuple[Shard, int]]]  # modality -> clip id -> (shard, row)
_MIN_TEMPLATE_VIDEO_COUNT = 4


def sort_by_generation(shards: Iterable[Shard]) -> list[Shard]:
    return sorted(shards, key=lambda shard: (shard.header.generation, shard.path.name))


def build_index(shards: Iterable[Shard]) -> ShardIndex:
    index: ShardIndex = {SKELETON: {}, FAILURE: {}}
    for shard in sort_by_generation(shards):
        locations = index.setdefault(shard.header.modality, {})
        locations.update((clip_id, (shard, row)) for row, clip_id in enumerate(shard.ids))
    return index


class Shards:
    """Lazy and read-only. It keeps no file open, so it can be forked or pickled."""

    def __init__(self, folder: str | Path) -> None:
        self.directory = Path(folder)
        shards = sort_by_generation(map(open_shard, list_shard_paths(self.directory)))
        if not shards:
            raise JoloError(f"{self.directory}: contains no shards. Run `extract` first")
        self._header = shards[-1].header  # the newest
        for shard in shards:
            settings, modality = shard.header.settings, shard.header.modality
            if differences := "; ".join(settings.list_differences(self.settings, modality)):
                raise JoloError(f"{shard.path}: differs from the newest shard: {differences}")
        self._index = build_index(shards)
        self._entries: dict[tuple[str, str], ClipMetadata] = {}

    @property
    def settings(self) -> FeatureConfig:
        return self._header.settings

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The dataset's class names, then labels that only clips with missing sources have."""
        labels = {self.entry(clip_id).label for clip_id in self.listed_ids}
        return (*self._header.classes, *sorted(labels - set(self._header.classes)))

    @property
    def modalities(self) -> list[str]:
        return [modality for modality in self._index if modality != FAILURE]

    @cached_property
    def ids(self) -> list[str]:
        """The clips that have a skeleton, sorted."""
        return sorted(self._index[SKELETON])

    @cached_property
    def listed_ids(self) -> list[str]:
        """`ids` and the clips whose skeleton could not be extracted, sorted."""
        return sorted(self._index[SKELETON].keys() | self._index[FAILURE].keys())

    def ids_with(self, modality: str) -> list[str]:
        return [clip_id for clip_id in self.listed_ids if clip_id in self._index.get(modality, ())]

    def get_failure_reason(self, clip_id: str) -> str | None:
        """Why the clip has no skeleton, or None if it has one."""
        return (
            None
            if clip_id in self._index[SKELETON]
            else bytes(self.read(clip_id, FAILURE)).decode()
        )

    def entry(self, clip_id: str, modality: str | None = None) -> ClipMetadata:
        """A clip's label, subject and splits, or with `modality` the fingerprints of that array."""
        modality = modality or (SKELETON if clip_id in self._index[SKELETON] else FAILURE)
        if (modality, clip_id) not in self._entries:  # split selection reads each one many times
            shard, row = self._locate_clip(clip_id, modality)
            self._entries[modality, clip_id] = shard.get_metadata(row)
        return self._entries[modality, clip_id]

    def shape(self, clip_id: str, modality: str = SKELETON) -> tuple[int, ...]:
        """The shape of the stored array, without reading its values."""
        shard, row = self._locate_clip(clip_id, modality)
        return shard.get_shape(row)

    def read(self, clip_id: str, modality: str = SKELETON) -> np.ndarray:
        """Read a clip's array and verify its checksum. Raises KeyError if `modality` is missing."""
        shard, row = self._locate_clip(clip_id, modality)
        return decode_stored_array(modality, shard.read(row))

    def get_checksum(self, clip_id: str, modality: str = SKELETON) -> int:
        shard, row = self._locate_clip(clip_id, modality)
        return int(shard.table["crc32"][row])

    @cached_property
    def has_format_1_clips(self) -> bool:
        shards = {shard for shard, _ in self._index[SKELETON].values()}
        return not all(shard.table["content"].all() for shard in shards)

    @cached_property
    def template_pose_digests(self) -> set[int]:
        """Poses that many videos share, such as fixed patch positions, identify no recording."""
        pairs = {self.entry(clip_id).recording[:2] for clip_id in self.ids}
        counts = Counter(poses for video, poses in pairs if video)
        return {poses for poses, count in counts.items() if count >= _MIN_TEMPLATE_VIDEO_COUNT}

    def list_superseded_ids(self) -> set[str]:
        """Return the old entries of clips that moved between partitions, which no writer sees."""
        unlisted_ids = {
            i for manifest in read_manifests(self.directory) for i in manifest.unlisted_ids
        }
        recordings = {i: self.entry(i).recording for i in self.listed_ids if unlisted_ids}
        return find_superseded_ids(recordings, unlisted_ids)

    def count_unrecorded_failures(self) -> int:
        """Count the clips without a skeleton that only `failures.csv` names, as in format 1."""
        if not self.has_format_1_clips:
            return 0
        ids = set()
        for path in self.directory.glob("failures*.csv"):
            with path.open(errors="replace", newline="") as file:
                ids |= {row[0] for row in csv.reader(file) if row[3:] == ["no"]}
        return len(ids - set(self.listed_ids))

    def require_complete(self) -> None:
        """Raise if the extraction was interrupted, or a partition or shard is missing."""
        require_complete(self.directory)

    def _locate_clip(self, clip_id: str, modality: str) -> tuple[Shard, int]:
        try:
            return self._index[modality][clip_id]
        except KeyError:
            raise KeyError(f"{self.directory} has no {modality} for clip {clip_id}") from None
