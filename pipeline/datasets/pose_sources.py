"""Matching of videos with their pose files and directories."""

import os
import re
import time
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from pipeline.datasets.types import Clip
from pipeline.errors import JoloError
from pipeline.poses.formats import POSE_FORMATS
from pipeline.poses.formats.frame_files import FrameFiles, find_frame_prefix, group_frame_files
from pipeline.utils.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES

# UTD-MHAD's depth videos are .mat files too, so that suffix does not identify a pose file.
POSE_SUFFIXES = frozenset(POSE_FORMATS) - {".mat"}
ALPHAPOSE_FILE_NAME = "alphapose-results.json"
# Pose files without a reader. They are reported, so that estimated poses do not replace them.
_UNSUPPORTED_SUFFIXES = frozenset(".c3d .h5 .hdf5 .parquet .pickle .slp .trc .xlsx".split())
_NAME_SUFFIXES = ("_json", "_poses", "_pose", "_keypoints", "_landmarks")
# The names that MMPose, DeepLabCut and scripts derive from a video's stem.
_DERIVED_STEM = re.compile(
    rf"results_(.+)|(.+?)(?:DLC|DeepCut)_.+|(.+)(?:{'|'.join(_NAME_SUFFIXES)})"
)
_FRAME_FILE_START = re.compile(
    rb'(\xef\xbb\xbf)?\s*(\{\s*("version"[^,]*,\s*)?"(people|bodies)"'  # OpenPose
    rb'|\[\s*\{\s*"keypoints"\s*:\s*\[\s*\['  # MMPose
    rb"|\d+( [-+.\de]+){8})"  # Ultralytics
)
_MTIME_RESOLUTION_NS = 2 * 10**9


@dataclass(frozen=True)
class DirectoryIndex:
    names: frozenset[str] = frozenset()
    pose_files: dict[str, list[str]] = field(default_factory=dict)  # video stem -> file names
    frame_files: dict[str, FrameFiles] = field(default_factory=dict)  # by name prefix


def get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def remove_suffix(path: str) -> str:
    suffix = get_suffix(path)
    return path[: -len(suffix)] if suffix in VIDEO_SUFFIXES or suffix in POSE_SUFFIXES else path


def read_file_start(path: str, byte_count: int) -> bytes:
    """Return the first bytes of a regular file, or b"" if it is not readable."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            return file.read(byte_count)
    return b""


def index_directory(directory: str) -> DirectoryIndex:
    """Return the pose files in `directory`, which need not exist."""
    try:
        mtime_ns = os.stat(directory or ".").st_mtime_ns
        # A directory that changed within the timestamp resolution can change again undetected.
        is_stable = abs(time.time_ns() - mtime_ns) > _MTIME_RESOLUTION_NS
        build = _build_index if is_stable else _build_index.__wrapped__
        return build(os.path.abspath(directory), mtime_ns)
    except OSError:
        return DirectoryIndex()


@lru_cache(maxsize=1024)
def _build_index(directory: str, mtime_ns: int) -> DirectoryIndex:
    """`mtime_ns` is only part of the cache key."""
    names = sorted(name for name in os.listdir(directory) if name[0] != ".")
    video_stems = {remove_suffix(name) for name in names if get_suffix(name) in VIDEO_SUFFIXES}
    groups = group_frame_files(name for name in names if name.rpartition(".")[0] not in video_stems)
    frame_files = {
        prefix: files
        for prefix, files in groups.items()
        if any(_is_frame_file(f"{directory}/{name}") for _, name in files[:3])
    }
    frame_names = {name for files in frame_files.values() for _, name in files}
    pose_files: dict[str, list[str]] = {}
    suffixes = POSE_SUFFIXES | _UNSUPPORTED_SUFFIXES
    for name in names:
        stem, suffix = os.path.splitext(name)
        if name in frame_names or suffix.lower() not in suffixes:
            continue
        stems = {stem}
        if stem not in video_stems and (match := _DERIVED_STEM.fullmatch(stem)):
            stems.update(filter(None, match.groups()))
        if name == ALPHAPOSE_FILE_NAME and len(video_stems) == 1:
            stems |= video_stems
        for key in stems:
            pose_files.setdefault(key, []).append(name)
    return DirectoryIndex(frozenset(names), pose_files, frame_files)


def _is_frame_file(path: str) -> bool:
    if re.search(r"_\d{12}_keypoints\.json$", path):
        return True
    start = read_file_start(path, 4096)
    return bool(_FRAME_FILE_START.match(start)) and b'"image_id"' not in start


def find_tool_output(directory: str) -> str | None:
    """Return the pose file or per-frame directory in a pose estimator's output `directory`."""
    index = index_directory(directory)
    if ALPHAPOSE_FILE_NAME in index.names:
        return f"{directory}/{ALPHAPOSE_FILE_NAME}"
    if index.frame_files:
        return directory
    nested = (f"{directory}/{name}" for name in ("sep-json", "labels") if name in index.names)
    return next((path for path in nested if index_directory(path).frame_files), None)


def list_pose_sources(video: str) -> list[str]:
    """Return every pose file and directory that is named after `video`, which need not exist."""
    directory, name = os.path.split(video)
    if sources := _list_named_sources(directory, remove_suffix(name), name):
        return sources
    if remove_suffix(name) != name or os.path.isdir(video):
        return []
    return _list_named_sources(directory, os.path.splitext(name)[0], name)  # an unknown suffix


def _list_named_sources(directory: str, stem: str, name: str) -> list[str]:
    index = index_directory(directory)
    file_names = sorted({*index.pose_files.get(stem, ()), *index.pose_files.get(name, ())})
    sources = [os.path.join(directory, file_name) for file_name in file_names]
    for suffix in ("", *_NAME_SUFFIXES):
        if stem + suffix not in index.names:
            continue
        if os.path.isdir(path := os.path.join(directory, stem + suffix)):
            if output := find_tool_output(path):
                sources.append(output)
            elif _is_unreadable_output(path, has_name_suffix=bool(suffix)):
                sources.append(path)
    shared = [directory or "."] + [os.path.join(directory, "labels")] * ("labels" in index.names)
    return sources + [path for path in shared if stem in index_directory(path).frame_files]


def _is_unreadable_output(directory: str, has_name_suffix: bool) -> bool:
    """Whether `directory` is meant to contain poses, although none were recognized in it."""
    names = index_directory(directory).names
    if any(get_suffix(name) in IMAGE_SUFFIXES | VIDEO_SUFFIXES for name in names):
        return False
    return has_name_suffix or "labels" in names or bool(group_frame_files(names))


def find_sidecar_poses(video: str) -> str | None:
    """Return the one pose source of `video`. Raise JoloError if several have equal precedence."""
    sources = list_pose_sources(video)
    if len(sources) > 1:
        ranks = list(map(_rank_source, sources))
        sources = [path for path, rank in zip(sources, ranks, strict=True) if rank == min(ranks)]
    if len(sources) > 1:
        raise JoloError(
            f"{video}: {len(sources)} pose sources match: {', '.join(sources)}; expected 1. Remove "
            "or rename the others, or select one with --poses or the `poses` column of clips.csv"
        )
    return sources[0] if sources else None


def _rank_source(path: str) -> int:
    """Return 0 for the user's poses, 1 if their format has no reader, and 2 if JOLO wrote them."""
    if get_suffix(path) == ".npz":
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return 2 if "estimator.npy" in archive.namelist() else 0
    return int(get_suffix(path) in _UNSUPPORTED_SUFFIXES)


def find_poses_in_directory(directory: Path, video: str) -> str | None:
    """Find poses for the relative path `video` in `directory`, dropping leading parts in turn."""
    if directory.is_file():
        return str(directory)
    parts = Path(video.lstrip("/")).parts
    candidates = (os.path.join(directory, *parts[start:]) for start in range(len(parts)))
    return next(filter(None, map(find_sidecar_poses, candidates)), None)


def require_unique_pose_sources(clips: Iterable[Clip]) -> None:
    """Raise JoloError if two different videos would get the same poses."""
    videos_by_path: dict[str, dict[str, str]] = {}  # pose path -> video -> clip name
    for clip in clips:
        for path in (clip.sources.poses, clip.sources.anchors):
            if path and clip.sources.video:
                videos_by_path.setdefault(path, {})[clip.sources.video] = clip.sources.name
    for path, names in videos_by_path.items():
        if len(names) == 1:
            continue
        videos_by_entry: dict[str, str] = {}
        for video, entry in zip(names, _list_entries(path, names.values()), strict=True):
            other = video if entry is None else videos_by_entry.setdefault(entry, video)
            if other != video and os.path.realpath(other) != os.path.realpath(video):
                raise JoloError(
                    f"{path}: would give the same poses to {other} and {video}. Provide poses "
                    "for each video, in the same class directories or under distinct names"
                )


def _list_entries(path: str, clip_names: Iterable[str]) -> list[str | None]:
    """Return the key of the poses that each name selects in `path`, or None if it selects none."""
    if os.path.isdir(path):
        groups = group_frame_files(index_directory(path).names)
        return [find_frame_prefix(groups, name) for name in clip_names]
    if get_suffix(path) == ".pkl" and os.path.isfile(path):
        from pipeline.poses.formats.annotations import load_annotations

        matches = map(load_annotations(Path(path)).find_clips, clip_names)
        return [names[0] if len(names) == 1 else None for names in matches]
    return ["" for _ in clip_names]
