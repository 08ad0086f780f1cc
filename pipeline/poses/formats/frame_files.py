"""Names in a directory of per-frame pose files, which may belong to several videos."""

import os
import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from pipeline.errors import JoloError
from pipeline.utils import limits
from pipeline.utils.watchdog import send_heartbeat

_FRAME_FILE_NAME = re.compile(r"(?!\.)(|.*\D)(\d+)\D*\.(?:json|txt)", re.IGNORECASE)

FrameFiles = list[tuple[int, str]]  # (frame number, file name), sorted


def group_frame_files(names: Iterable[str]) -> dict[str, FrameFiles]:
    """Group the numbered .json and .txt `names` by the prefix that precedes the frame number."""
    groups: dict[str, FrameFiles] = {}
    for name in names:
        if match := _FRAME_FILE_NAME.fullmatch(name):
            groups.setdefault(match[1].removesuffix("_"), []).append((int(match[2]), name))
    files = sorted(file for group in groups.values() for file in group)
    # Pose2Sim appends the frame index to each image's name, so no two prefixes are equal.
    if len(groups) == len(files) > 1 and all(
        name.endswith(f"_{index:06}.json") for index, (_, name) in enumerate(files, files[0][0])
    ):
        return {"": files}
    return {prefix: sorted(group) for prefix, group in groups.items()}


def find_frame_prefix(groups: dict[str, FrameFiles], clip_name: str) -> str | None:
    """Return the key of `groups` for `clip_name`. A single group serves any name."""
    name = os.path.basename(clip_name)
    if len(groups) == 1:
        return next(iter(groups))
    prefixes = (name, f"{name}_rgb", os.path.splitext(name)[0])
    return next((prefix for prefix in prefixes if prefix in groups), None)


def list_frame_files(directory: Path, clip_name: str) -> FrameFiles:
    groups = group_frame_files(os.listdir(directory))
    if (prefix := find_frame_prefix(groups, clip_name)) is None:
        actual = f"only files for {', '.join(sorted(groups)[:5])}" if groups else "none"
        raise JoloError(
            f"{directory}: expected a numbered .json or .txt file per frame of {clip_name!r}, "
            f"got {actual}. Pass the directory that contains them"
        )
    files = groups[prefix]
    limits.require_within_limit(directory, "frames", files[-1][0], limits.MAX_FRAME_COUNT)
    for (number, name), (next_number, next_name) in pairwise(files):
        if number == next_number:
            raise JoloError(f"{directory}: {name} and {next_name} are one frame. Remove one")
    return files


def read_frame_file(path: Path) -> bytes:
    send_heartbeat()
    limits.require_within_limit(path, "bytes", path.stat().st_size, limits.MAX_POSE_FILE_BYTES)
    return path.read_bytes()
