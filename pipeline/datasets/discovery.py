"""Discovery of videos and pose files in a dataset without `clips.csv`."""

import os
import re
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from pathlib import Path

from pipeline.datasets.class_tree import find_class_level, is_parent_name, parse_subset
from pipeline.datasets.clip_csv import ClipRow, normalize_text
from pipeline.datasets.pose_sources import (
    ALPHAPOSE_FILE_NAME,
    POSE_SUFFIXES,
    find_poses_in_directory,
    find_sidecar_poses,
    find_tool_output,
    get_suffix,
    index_directory,
    list_pose_sources,
    read_file_start,
    remove_suffix,
)
from pipeline.datasets.types import ClipSources
from pipeline.errors import JoloError
from pipeline.utils.files import IMAGE_SUFFIXES, list_files, walk_directory
from pipeline.video.file_type import is_video_file

_SYSTEM_FILE_NAMES = ("thumbs.db", "desktop.ini")
# Videos on which DeepLabCut and AlphaPose have drawn their results.
_RENDERED_VIDEO = re.compile(r".+(DLC|DeepCut)_.+_(labeled|full)\.\w+|AlphaPose_.+")
_POSE_CONTENT = {
    ".json": re.compile(rb'\A(?!\s*\{\s*")|keypoint|skeleton|meta_info|people|bodies|"data"'),
    ".csv": re.compile(rb"(?i)bodyparts|(?<![a-z])x(?![a-z])"),
}


@dataclass
class _Listing:
    """Paths relative to the root."""

    videos: list[str] = field(default_factory=list)
    poses: list[tuple[str, str]] = field(default_factory=list)  # (path, name in a shared directory)
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def scan_class_directories(
    root: Path, pose_directory: Path | None = None
) -> tuple[list[ClipRow], tuple[str, ...]]:
    """Return the clips under `root`, and notes that name every file that is not used."""
    listing = _list_directory_tree(root, pose_directory)
    rows = [ClipRow("", video=path, location=path) for path in listing.videos]
    rows += [ClipRow("", poses=p, name=name, location=name or p) for p, name in listing.poses]
    parents = [_get_directories(row.location) for row in rows]
    video_count = len(listing.videos)
    level = find_class_level(root, set(parents[:video_count]), set(parents[video_count:]))
    has_classes = any(len(directories) > level for directories in parents)
    labeled_rows = []
    for row, directories in zip(rows, parents, strict=True):
        if len(directories) > level:
            subsets = map(parse_subset, directories[:level] + directories[level + 1 :])
            label, subset = normalize_text(directories[level]), next(filter(None, subsets), "")
            labeled_rows.append(replace(row, label=label, split=subset))
        elif row.video or not has_classes:
            raise JoloError(
                f"{root / row.location}: is outside a class directory. Move the clips into one "
                "directory per class, or list them in clips.csv"
            )
        else:
            listing.skipped.append(row.location)
    return labeled_rows, (*listing.notes, *_describe_skipped(listing.skipped))


def _get_directories(path: str) -> tuple[str, ...]:
    """Return the directories that contain a clip. An estimator's output directory is the clip."""
    clip_path = re.sub(rf"/({ALPHAPOSE_FILE_NAME}|sep-json)$", "", path)
    return tuple(clip_path.split("/")[:-1])


def _list_directory_tree(root: Path, pose_directory: Path | None) -> _Listing:
    listing, root_prefix = _Listing(), os.path.join(root, "")
    used_paths: set[str] = set()  # the pose sources of the videos
    used_stems: set[str] = set()
    excluded = pose_directory and os.path.realpath(pose_directory)
    for directory, directories, files in walk_directory(root):
        relative = os.path.relpath(directory, root)
        prefix = "" if relative == "." else f"{relative}/"
        if prefix and excluded and os.path.realpath(directory) == excluded:
            listing.notes.append(f"{relative} is the --poses directory, so it has no clips")
            directories.clear()
            continue
        videos = [
            name
            for name in files
            if not _RENDERED_VIDEO.fullmatch(name) and is_video_file(f"{directory}/{name}")
        ]
        frame_files = index_directory(directory).frame_files
        frame_names = {name for group in frame_files.values() for _, name in group}
        others = sorted(set(files) - frame_names - set(videos))
        images = [name for name in others if get_suffix(name) in IMAGE_SUFFIXES]
        pose_count = sum(get_suffix(name) in POSE_SUFFIXES for name in others)
        may_be_clip = not videos and len(list(dropwhile(is_parent_name, relative.split("/")))) > 1
        is_image_sequence = may_be_clip and len(images) > max(pose_count, 1)
        video_paths = [relative] if is_image_sequence else [prefix + name for name in videos]
        listing.videos += video_paths
        for video in video_paths:
            sources = list_pose_sources(root_prefix + video)
            used_paths.update(source.removeprefix(root_prefix) for source in sources)
            used_stems.update({video, os.path.splitext(video)[0]})
        output = find_tool_output(directory) if may_be_clip else None
        # `labels` is shared by the videos beside it, whereas other outputs are named after a clip.
        if output and os.path.basename(output) == "labels" and not is_image_sequence:
            output = output if os.path.relpath(output, root) in used_paths else None
        is_single_clip = len(frame_files) <= 1 and os.path.basename(relative) != "labels"
        if is_image_sequence or (
            may_be_clip and is_single_clip and (output or relative in used_paths)
        ):
            source = os.path.relpath(output or directory, root)
            if not is_image_sequence:
                listing.poses.append((source, ""))
            unused = [n for n in others if not (is_image_sequence and n in images)]
            listing.skipped += [prefix + n for n in unused + directories if prefix + n != source]
            directories.clear()
            continue
        if not prefix:  # files beside the class directories are not clips
            continue
        video_prefix = prefix.removesuffix("labels/")
        for stem in frame_files:
            if relative not in used_paths or video_prefix + stem not in used_stems:
                listing.poses.append(
                    (relative, video_prefix + (stem or os.path.basename(relative)))
                )
        for name in others:
            if prefix + name not in used_paths and _is_pose_file(f"{directory}/{name}"):
                listing.poses.append((prefix + name, ""))
            else:
                listing.skipped.append(prefix + name)
    listing.poses = [(p, name) for p, name in listing.poses if name or p not in used_paths]
    listing.skipped = [path for path in listing.skipped if path not in used_paths]
    return listing


def _is_pose_file(path: str) -> bool:
    """Whether a file without a video is a clip. JSON and CSV files may be metadata instead."""
    suffix = get_suffix(path)
    if suffix in _POSE_CONTENT:
        return bool(_POSE_CONTENT[suffix].search(read_file_start(path, 4096)))
    return suffix in POSE_SUFFIXES


def _describe_skipped(paths: list[str]) -> tuple[str, ...]:
    names_by_directory: dict[str, list[str]] = {}
    system_files = []
    for directory, name in map(os.path.split, sorted(paths)):
        if name.lower() in _SYSTEM_FILE_NAMES:
            system_files.append(name)
        else:
            names_by_directory.setdefault(directory, []).append(name)
    notes = [
        f"Skipped in {directory}, as neither clips nor their poses: {', '.join(names)}"
        for directory, names in names_by_directory.items()
    ]
    if system_files:
        notes.append(
            f"Skipped system files ({len(system_files)}): {', '.join(sorted({*system_files}))}"
        )
    return tuple(notes)


def resolve_sources(path: Path, poses: Path | None) -> ClipSources:
    """Resolve one video or pose file. `poses` is its pose source, or a directory to search."""
    for source in (path, poses):
        if source is not None and not source.exists():
            raise JoloError(f"{source}: no such file or directory")
    name = os.path.basename(remove_suffix(str(path)))
    if path.suffix.lower() in POSE_SUFFIXES or (
        path.is_dir() and not list_files(path, IMAGE_SUFFIXES)
    ):
        return ClipSources(name, poses=find_tool_output(str(path)) or str(path))
    if poses is None:
        pose_path = find_sidecar_poses(str(path))
    elif poses.is_dir():
        pose_path = find_poses_in_directory(poses, path.name) or find_tool_output(str(poses))
        if pose_path is None:
            raise JoloError(f"{poses}: contains no pose file that matches the name {path.name}")
    else:
        pose_path = str(poses)
    return ClipSources(name, pose_path, str(path), estimate_poses=pose_path is None)
