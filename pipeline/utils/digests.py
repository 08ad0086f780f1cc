"""64-bit digests of values and of file contents, and the signatures that detect a changed file."""

import hashlib
import os
import stat
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from pipeline.errors import JoloError
from pipeline.utils.files import get_natural_sort_key
from pipeline.utils.watchdog import send_heartbeat

_CHUNK_BYTES = 1 << 22


def hash_bytes(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def hash_values(*values: object) -> int:
    return hash_bytes(repr(values).encode())


def list_content_files(path: str | Path) -> list[str]:
    """Return `path`, or the non-hidden files of that directory in natural sort order."""
    if not os.path.isdir(path):
        return [os.fspath(path)]
    paths = [entry.path for entry in os.scandir(path) if entry.name[0] != "." and entry.is_file()]
    return sorted(paths, key=get_natural_sort_key)


def get_file_signature(path: str | Path) -> str | None:
    """Return text that changes whenever the content may have changed; None if `path` is missing.

    It includes the inode's change time, which archivers and `cp -p` cannot preserve.
    """
    try:
        stats = [os.stat(path)]
        if stat.S_ISDIR(stats[0].st_mode):
            stats += [entry.stat() for entry in os.scandir(path) if entry.name[0] != "."]
    except OSError:
        return None
    return f"{len(stats)}:{sum(s.st_size + s.st_mtime_ns + s.st_ctime_ns for s in stats)}"


def hash_file(path: str | Path) -> int:
    """Return the digest of a file, or of a directory's files in the order of their names."""
    return _hash_file_version(os.fspath(path), get_file_signature(path))


def try_hash_file(path: str) -> int | None:
    with suppress(JoloError):  # the reader of the file reports the error
        return hash_file(path)
    return None


@lru_cache(maxsize=16)
def _hash_file_version(path: str, signature: str | None) -> int:
    """`signature` is only part of the cache key."""
    digest = hashlib.sha256()  # hardware-accelerated, unlike BLAKE2
    try:
        for member in list_content_files(path):
            with open(member, "rb", buffering=0) as file:
                while chunk := file.read(_CHUNK_BYTES):
                    send_heartbeat()
                    digest.update(chunk)
    except OSError as error:
        raise JoloError(f"{path}: cannot be read: {error.strerror}") from error
    return int.from_bytes(digest.digest()[:8], "little")
