"""The partitions of an extraction, and the manifest that each one writes."""

import json
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from os import fsencode
from pathlib import Path

from pipeline.config import FeatureConfig
from pipeline.errors import JoloError
from pipeline.shards.format import FORMAT_VERSION, list_shard_paths
from pipeline.utils.files import write_atomically
from pipeline.utils.validation import parse_dataclass


@dataclass(frozen=True)
class Partition:
    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Partition":
        """Parse `I/N`. Index N maps to 0, so job arrays may be zero-based or one-based."""
        index, _, count = text.partition("/")
        if not (index.isdecimal() and count.isdecimal() and int(index) <= int(count) > 0):
            raise JoloError(f"--part {text}: expected I/N with I from 0 to N, as in 3/8")
        return cls(int(index) % int(count), int(count))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    @property
    def name(self) -> str:
        return f"{self.index}of{self.count}"

    def contains_clip(self, clip_id: str) -> bool:
        return self.count == 1 or zlib.crc32(fsencode(clip_id)) % self.count == self.index


@dataclass(frozen=True)
class PartitionManifest:
    part: Partition
    settings: FeatureConfig
    written: float  # Unix time
    shards: list[str] | None  # its shard file names; None until the partition is complete
    root: str = ""  # identifies the dataset's directory
    unlisted_ids: tuple[str, ...] = ()  # stored clips that the dataset no longer lists


def write_manifest(
    directory: Path,
    partition: Partition,
    settings: FeatureConfig,
    root: str,
    shards: list[str] | None,
    unlisted_ids: Iterable[str] = (),
) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "part": str(partition),
        "written": time.time(),
        "shards": shards,
        "root": root,
        "unlisted_ids": sorted(unlisted_ids),
        "settings": asdict(settings),
    }
    write_atomically(directory / f"part-{partition.name}.json", json.dumps(content))


def list_manifest_paths(directory: Path) -> list[Path]:
    return sorted(directory.glob("part-*of*.json"))


def read_manifests(directory: Path) -> list[PartitionManifest]:
    manifests = []
    for path in list_manifest_paths(directory):
        try:
            content = json.loads(path.read_bytes())
            content["part"] = Partition.parse(content["part"])
            manifests.append(parse_dataclass(PartitionManifest, content))
        except (ValueError, KeyError, TypeError) as error:
            raise JoloError(f"{path}: corrupt manifest ({error}). Run `extract` again") from error
    return manifests


def read_stored_settings(directory: Path) -> FeatureConfig | None:
    """Return the settings of a directory that has shards and readable manifests."""
    with suppress(JoloError):
        for manifest in read_manifests(directory) if list_shard_paths(directory) else ():
            return manifest.settings
    return None


def require_complete(directory: Path) -> None:
    """Raise unless every partition of the latest extraction is complete and its shards exist."""
    manifests = read_manifests(directory)
    count = max(manifests, key=lambda manifest: manifest.written).part.count if manifests else 1
    shard_names = {m.part: m.shards for m in manifests if m.shards is not None}
    partitions = [Partition(index, count) for index in range(count)]
    remedy = "Run `extract` again"
    if unfinished := ", ".join(str(p) for p in partitions if p not in shard_names):
        prefix = f"part {unfinished} is missing or" if count > 1 else "its extraction is"
        raise JoloError(f"{directory}: {prefix} unfinished. {remedy} to complete it")
    for partition in partitions:
        for name in shard_names[partition]:
            if not (path := directory / name).exists():
                raise JoloError(f"{path} of part {partition} is missing. {remedy} to rebuild it")
