"""File system helpers: atomic writes, locks and sorted listings."""

import csv
import fcntl
import io
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from pipeline.errors import JoloError

VIDEO_SUFFIXES = frozenset(
    ".264 .265 .3g2 .3gp .apng .asf .avi .divx .dv .f4v .flv .gif .h264 .h265 .hevc .ivf .m2ts "
    ".m2v .m4v .mjpeg .mjpg .mkv .mov .mp4 .mpeg .mpg .mts .mxf .nut .ogv .rm .rmvb .ts .vob .webm "
    ".wmv .y4m".split()
)
IMAGE_SUFFIXES = frozenset(".bmp .jpeg .jpg .png .tif .tiff .webp".split())


@contextmanager
def create_atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced and renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary_path
        _fsync_path(temporary_path)
        temporary_path.replace(path)
        _fsync_path(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    with create_atomic_path(path) as temporary_path:
        # File names that are not UTF-8 contain surrogates.
        data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        temporary_path.write_bytes(data)


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return CSV text. Cells that a spreadsheet would evaluate are escaped with an apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [
            f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell
            for cell in row
        ]
        for row in rows
    )
    return text.getvalue()


def get_natural_sort_key(name: str) -> list[tuple[str, int]]:
    """Return a key that sorts frame2 before frame10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", name)]


def list_files(directory: Path, suffixes: Iterable[str]) -> list[Path]:
    """Return the non-hidden files in `directory` with one of `suffixes`, in natural sort order."""
    suffix_tuple = tuple(suffixes)
    names = [n for n in os.listdir(directory) if n.lower().endswith(suffix_tuple) and n[0] != "."]
    return [directory / name for name in sorted(names, key=get_natural_sort_key)]


def walk_directory(root: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Sorted `os.walk` that follows symlinks, and skips hidden entries and visited directories."""
    visited = set()
    for directory, directories, files in os.walk(root, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            directories.clear()
            continue
        visited.add(real_path)
        directories[:] = sorted(
            name for name in directories if not name.startswith((".", "__MACOSX"))
        )
        yield directory, directories, sorted(name for name in files if name[0] != ".")


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jolo"


@contextmanager
def acquire_file_lock(path: Path, busy_message: str = "", shared: bool = False) -> Iterator[None]:
    """Hold an advisory lock, released on process exit. A no-op on file systems without locks.

    If the lock is held elsewhere, raise JoloError(busy_message), or block if the message is empty.
    """
    with path.open("a+") as file:
        try:
            mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            fcntl.flock(file, mode | (fcntl.LOCK_NB if busy_message else 0))
        except BlockingIOError:
            raise JoloError(busy_message) from None
        except OSError:
            pass
        yield


@contextmanager
def capture_stderr() -> Iterator[IO[bytes]]:
    """Redirect file descriptor 2, which native libraries log to, to a temporary file."""
    with tempfile.TemporaryFile() as log:
        original_stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(original_stderr, 2)
            os.close(original_stderr)
