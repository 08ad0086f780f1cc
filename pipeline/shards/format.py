"""The shard file format: serialization and checksum-verified reads. See docs/shards.md."""

import io
import json
import os
import uuid
import zlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from pipeline.config import FeatureConfig
from pipeline.errors import JoloError
from pipeline.utils.files import write_atomically
from pipeline.utils.validation import parse_dataclass

FORMAT_VERSION = 2
FAILURE = "failure"  # in place of a modality: a clip that has no skeleton, and the reason as UTF-8
_MAX_AXES = 6
_TEXT_COLUMNS = ("id", "label", "subject", "splits", "estimator")
_NUMBER_COLUMNS = {
    "source": "<u8", "content": "<u8", "video": "<u8", "poses": "<u8", "start": "<f8", "end": "<f8",
    "width": "<i4", "height": "<i4", "offset": "<i8", "crc32": "<u4",
}  # fmt: skip


class CorruptShardError(JoloError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path}: corrupt shard ({cause}). Run `extract` again to rebuild it")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return JoloError, self.args


@dataclass(frozen=True)
class ShardHeader:
    modality: str
    settings: FeatureConfig
    classes: tuple[str, ...]
    part: str  # the partition, as "I/N"
    generation: int  # a clip in several shards is read from the one with the highest generation
    made_by: tuple[str, ...]  # readers, solvers and devices


class Recording(NamedTuple):
    """The content that a clip is cut from, independent of file names. A digest of 0 is unknown."""

    video: int = 0  # digest of the file
    poses: int = 0  # digest of the coordinates
    start: float = 0  # seconds
    end: float = 0  # 0: the end of the recording


def find_superseded_ids(recordings: Mapping[str, Recording], unlisted_ids: Set[str]) -> set[str]:
    """Return the unlisted clips whose sources a listed clip has: moved, or with a new range."""
    sources = {
        clip_id: (r.video, r.poses) for clip_id, r in recordings.items() if r.video or r.poses
    }
    listed_sources = {pair for clip_id, pair in sources.items() if clip_id not in unlisted_ids}
    return {clip_id for clip_id in unlisted_ids if sources.get(clip_id) in listed_sources}


@dataclass(frozen=True, slots=True)
class ClipMetadata:
    """A row of a clip table. Patch and image shards set only `id`, `source` and `content`."""

    id: str
    source: int  # a fingerprint of the source files' signatures
    label: str = ""
    subject: str = ""
    splits: str = ""
    frame_size: tuple[int, int] = (0, 0)
    content: int = 0  # a fingerprint of the source files' contents; 0 in format 1
    recording: Recording = Recording()
    estimator: str = ""  # PoseEstimator.identity; empty for poses from a file


@dataclass(frozen=True, eq=False)
class Shard:
    path: Path
    header: ShardHeader
    table: np.ndarray  # one record per clip
    dtype: np.dtype
    values_offset: int  # the byte offset of the `values` dataset in the file

    @property
    def ids(self) -> list[str]:
        return [os.fsdecode(clip_id) for clip_id in self.table["id"].tolist()]

    def get_metadata(self, row: int) -> ClipMetadata:
        values = self.table[row].item()
        *texts, source, content, video, poses, start, end, width, height, _, _, _ = values
        clip_id, label, subject, splits, estimator = map(os.fsdecode, texts)
        recording = Recording(video, poses, start, end)
        return ClipMetadata(
            clip_id, source, label, subject, splits, (width, height), content, recording, estimator
        )

    def get_shape(self, row: int) -> tuple[int, ...]:
        return tuple(size for size in self.table["shape"][row].tolist() if size >= 0)

    def read(self, row: int) -> np.ndarray:
        """Read a clip's array directly: HDF5 is slower, takes locks and is not fork-safe."""
        *_, offset, checksum, _ = self.table[row].item()
        array = np.empty(self.get_shape(row), self.dtype)
        try:
            with open(self.path, "rb") as file:
                file.seek(self.values_offset + offset * self.dtype.itemsize)
                file.readinto(array.data)
        except OSError as error:
            raise JoloError(f"{self.path}: cannot be read: {error.strerror}") from error
        if zlib.crc32(array.data) != checksum:
            raise CorruptShardError(self.path, f"checksum mismatch in clip {self.ids[row]}")
        return array


def _create_table(row_count: int, text_widths: dict[str, int]) -> np.ndarray:
    texts = [(name, f"S{text_widths.get(name) or 1}") for name in _TEXT_COLUMNS]
    return np.zeros(row_count, [*texts, *_NUMBER_COLUMNS.items(), ("shape", "<i4", _MAX_AXES)])


def _upgrade_format_1_table(stored: np.ndarray) -> np.ndarray:
    names = stored.dtype.names or ()
    table = _create_table(len(stored), {name: stored.dtype[name].itemsize for name in names})
    for name in names:
        table[name] = stored[name]
    return table


def write_shard(
    directory: Path, header: ShardHeader, clips: Sequence[tuple[ClipMetadata, np.ndarray]]
) -> Path:
    rows = [metadata for metadata, _ in clips]
    arrays = [np.ascontiguousarray(array) for _, array in clips]
    texts = {name: [os.fsencode(getattr(row, name)) for row in rows] for name in _TEXT_COLUMNS}
    table = _create_table(len(clips), {name: max(map(len, texts[name])) for name in texts})
    for name, values in texts.items():
        table[name] = values
    table["source"] = [row.source for row in rows]
    table["content"] = [row.content for row in rows]
    for name in Recording._fields:
        table[name] = [getattr(row.recording, name) for row in rows]
    table["width"], table["height"] = np.array([row.frame_size for row in rows]).T
    table["offset"] = np.cumsum([0] + [array.size for array in arrays[:-1]])
    table["crc32"] = [zlib.crc32(array.data) for array in arrays]
    table["shape"] = [array.shape + (-1,) * (_MAX_AXES - array.ndim) for array in arrays]
    header_json = json.dumps(asdict(header)).encode()

    # Serialized in memory, so that a full disk raises OSError and leaves no HDF5 handle open.
    content = io.BytesIO()
    with h5py.File(content, "w", libver=("v110", "v110")) as file:  # v110 checksums HDF5 metadata
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["crc32"] = zlib.crc32(header_json + table.tobytes())
        file["header"] = np.bytes_(header_json)
        file["clips"] = table
        file["values"] = np.concatenate([array.reshape(-1) for array in arrays])
    prefix = f"{header.modality}-{header.part.replace('/', 'of')}-{header.generation:05}"
    path = directory / f"{prefix}-{uuid.uuid4().hex[:8]}.h5"
    write_atomically(path, content.getbuffer())
    return path


def open_shard(path: Path) -> Shard:
    try:
        with h5py.File(path, "r", locking=False) as file:
            version = int(file.attrs["format_version"])
            if version > FORMAT_VERSION:
                raise JoloError(
                    f"{path}: shard format {version}, but this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade JOLO"
                )
            header_json, table, values = bytes(file["header"][()]), file["clips"][:], file["values"]
            if zlib.crc32(header_json + table.tobytes()) != file.attrs["crc32"]:
                raise CorruptShardError(path, "checksum mismatch in the header or clip table")
            dtype, offset = values.dtype, values.id.get_offset()
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if errno := getattr(error, "errno", None):  # a file system error, not corruption
            raise JoloError(f"{path}: cannot be read: {os.strerror(errno)}") from error
        raise CorruptShardError(path, error) from error
    table = _upgrade_format_1_table(table) if version == 1 else table
    return Shard(path, parse_dataclass(ShardHeader, json.loads(header_json)), table, dtype, offset)


def list_shard_paths(directory: Path) -> list[Path]:
    return sorted(directory.glob("[!.]*-*of*-*-*.h5"))


def decode_stored_array(modality: str, stored: np.ndarray) -> np.ndarray:
    """Decode the JPEG strip of `rgb` or `frames`. Other modalities are returned unchanged."""
    if modality not in ("rgb", "frames"):
        return stored
    from PIL import Image

    strip = np.asarray(Image.open(io.BytesIO(stored.data), formats=["JPEG"]))
    return strip.reshape(-1, strip.shape[1], strip.shape[1], 3)
