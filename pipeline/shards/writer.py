"""Buffered writes and compaction for one partition of a shard directory."""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from pipeline.config import SKELETON, FeatureConfig
from pipeline.errors import JoloError
from pipeline.shards.format import (
    FAILURE,
    ClipMetadata,
    CorruptShardError,
    Shard,
    ShardHeader,
    list_shard_paths,
    open_shard,
    write_shard,
)
from pipeline.shards.partitions import (
    Partition,
    list_manifest_paths,
    read_manifests,
    write_manifest,
)
from pipeline.shards.reader import build_index
from pipeline.utils.files import acquire_file_lock
from pipeline.utils.interrupts import defer_interrupts

FLUSH_SECONDS = 30  # bounds the work lost if the process is killed
_FLUSH_BYTES = 64 << 20
_FLUSH_CLIP_COUNT = 4096

StoredClip = tuple[ClipMetadata, np.ndarray]


@contextmanager
def open_shard_writer(
    directory: Path, settings: FeatureConfig, classes: tuple[str, ...], partition: Partition
) -> Iterator["ShardWriter"]:
    """Lock `partition` and yield its writer. Buffered clips are flushed on exit, even on error."""
    directory.mkdir(parents=True, exist_ok=True)
    message = f"{directory}: another extraction is writing here. Wait for it, or use --part"
    with (
        acquire_file_lock(directory / ".lock", message, shared=partition.count > 1),
        acquire_file_lock(directory / f".lock-{partition.name}", message),
    ):
        writer = ShardWriter(directory, settings, classes, partition)
        try:
            yield writer
        finally:
            writer.flush()


class ShardWriter:
    def __init__(
        self,
        directory: Path,
        settings: FeatureConfig,
        classes: tuple[str, ...],
        partition: Partition,
    ) -> None:
        self._directory, self._partition = directory, partition
        self._root = ""
        self.corrupt_paths: list[Path] = []
        self._shards = list(filter(None, map(self._load_shard, list_shard_paths(directory))))
        for shard in self._shards:
            self._require_compatible(shard.header.settings, settings, shard.header.modality)
        if partition.count > 1:  # a running partition may not have written a shard yet
            for manifest in read_manifests(directory):
                if manifest.shards is None and manifest.part != partition:
                    self._require_compatible(manifest.settings, settings, "jfp")
        generation = max((shard.header.generation for shard in self._shards), default=0)
        self._header = ShardHeader(SKELETON, settings, classes, str(partition), generation, ())
        self._index = build_index(self._shards)
        self._buffers: dict[str, list[StoredClip]] = {}  # by modality
        self._made_by: set[str] = set()
        self._buffered_bytes, self._flush_time = 0, time.monotonic()

    def begin(self, root: str) -> None:
        """Mark the partition as unfinished. Nothing in the directory is modified before this."""
        self._root, directory = root, self._directory
        write_manifest(directory, self._partition, self._header.settings, root, None)
        for path in filter(self._owns_file, [*self.corrupt_paths, *directory.glob(".*.tmp")]):
            path.unlink(missing_ok=True)

    def _owns_file(self, path: Path) -> bool:
        name = self._partition.name
        return self._partition.count == 1 or f"-{name}-" in path.name or f"-{name}." in path.name

    def _load_shard(self, path: Path) -> Shard | None:
        """Open a shard and verify every checksum. Returns None if it is corrupt."""
        if not self._owns_file(path) and f"of{self._partition.count}-" in path.name:
            # Only the settings of a sibling partition's shard matter. It may be replaced right now.
            try:
                shard = open_shard(path)
            except JoloError:
                return None
            return replace(shard, table=shard.table[:0])
        try:
            shard = open_shard(path)
            for row in range(len(shard.table)):
                shard.read(row)
        except CorruptShardError:
            self.corrupt_paths.append(path)
            return None
        return shard

    def _require_compatible(
        self, stored: FeatureConfig, requested: FeatureConfig, modality: str
    ) -> None:
        if differences := stored.list_differences(requested, modality):
            raise JoloError(
                f"{self._directory}: was extracted with {'; '.join(differences)}. "
                "Use the same options, or another --out"
            )

    def get_metadata_by_modality(self, clip_id: str) -> dict[str, ClipMetadata]:
        locations = {m: clips[clip_id] for m, clips in self._index.items() if clip_id in clips}
        return {modality: shard.get_metadata(row) for modality, (shard, row) in locations.items()}

    def get_annotations(self, clip_id: str) -> ClipMetadata | None:
        stored = self.get_metadata_by_modality(clip_id)
        return stored.get(SKELETON) or stored.get(FAILURE)

    def list_ids(self) -> set[str]:
        """The ids of this partition's clips that have any stored modality."""
        return set(filter(self._partition.contains_clip, chain(*self._index.values())))

    def list_keys(self, clip_ids: Iterable[str]) -> set[tuple[str, str]]:
        """The stored (modality, clip id) keys of `clip_ids`."""
        return {(m, i) for i in clip_ids for m, clips in self._index.items() if i in clips}

    def add(
        self, modality: str, metadata: ClipMetadata, array: np.ndarray, made_by: Iterable[str]
    ) -> None:
        self._buffers.setdefault(modality, []).append((metadata, array))
        self._made_by.update(made_by)
        self._buffered_bytes += array.nbytes

    def update_metadata(self, metadata: ClipMetadata) -> None:
        """Rewrite a stored skeleton with a new label, subject or split, without re-extraction."""
        shard, row = self._index[SKELETON][metadata.id]
        self.add(SKELETON, metadata, shard.read(row), shard.header.made_by)
        self.flush_if_due()

    def flush_if_due(self) -> None:
        if (
            self._buffered_bytes > _FLUSH_BYTES
            or max(map(len, self._buffers.values()), default=0) >= _FLUSH_CLIP_COUNT
            or time.monotonic() - self._flush_time > FLUSH_SECONDS
        ):
            self.flush()

    @defer_interrupts()  # an interrupt would discard the unwritten buffers
    def flush(self) -> None:
        buffers, self._buffers = self._buffers, {}
        for modality in sorted(buffers, key=lambda name: name != SKELETON):
            self._write_shard(modality, buffers[modality], tuple(sorted(self._made_by)))
        self._made_by.clear()
        self._buffered_bytes, self._flush_time = 0, time.monotonic()

    def _write_shard(
        self, modality: str, clips: list[StoredClip], made_by: tuple[str, ...]
    ) -> None:
        self._header = replace(self._header, generation=self._header.generation + 1)
        header = replace(self._header, modality=modality, made_by=made_by)
        shard = open_shard(write_shard(self._directory, header, clips))
        self._shards.append(shard)
        self._index.setdefault(modality, {}).update(build_index([shard])[modality])

    def finish(
        self, deleted_keys: Collection[tuple[str, str]], unlisted_ids: Iterable[str] = ()
    ) -> None:
        """Delete these (modality, clip id) keys and superseded rows, then write the manifest."""
        self.flush()
        for shard in list(self._shards):
            modality, locations = shard.header.modality, self._index[shard.header.modality]
            current_rows = {i: row for row, i in enumerate(shard.ids) if locations[i][0] is shard}
            live_rows = [r for i, r in current_rows.items() if (modality, i) not in deleted_keys]
            if len(live_rows) == len(shard.table):
                continue
            if self._owns_file(shard.path):
                if clips := [(shard.get_metadata(row), shard.read(row)) for row in live_rows]:
                    self._write_shard(modality, clips, shard.header.made_by)
                self._shards.remove(shard)
                shard.path.unlink()
            elif len(live_rows) < len(current_rows):
                raise JoloError(
                    f"{shard.path}: contains outdated clips but is shared with other parts. "
                    "Run `extract` once without --part"
                )
        for path in filter(Path.exists, self.corrupt_paths):  # shared with other partitions
            raise JoloError(f"{path}: corrupt shard. Run `extract` once without --part")
        directory = self._directory
        if self._partition.count == 1:
            for path in (*list_manifest_paths(directory), *directory.glob("failures-*of*.csv")):
                path.unlink()
        names = [shard.path.name for shard in self._shards if len(shard.table)]
        write_manifest(
            directory, self._partition, self._header.settings, self._root, names, unlisted_ids
        )
