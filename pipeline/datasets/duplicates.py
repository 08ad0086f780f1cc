"""Detection of byte-identical source files."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from pipeline.utils.digests import list_content_files, try_hash_file


def hash_duplicate_candidates(paths: Iterable[str]) -> dict[str, str]:
    """Return a content digest of each file or directory that has the size of another one.

    Other paths cannot be copies, and are not read. Unreadable and empty ones are omitted.
    """
    paths_by_size = defaultdict(list)
    for path in set(paths):
        with suppress(OSError):
            if size := sum(map(os.path.getsize, list_content_files(path))):
                paths_by_size[size].append(path)
    candidates = (path for group in paths_by_size.values() if len(group) > 1 for path in group)
    return {path: f"{digest:016x}" for path in candidates if (digest := try_hash_file(path))}
