"""Inference of each clip's class and subset from the directories that contain it."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from pipeline.errors import JoloError

_SUBSET_NAME = re.compile(
    r"(?:(train|test)(?:ing)?|(val)(?:id|idation)?)(?:[ _-]?(?:set|data|videos|clips))?"
)
_WRAPPER_NAME = re.compile(
    r"(video|clip|dataset|frame|rawframe|image|pose|keypoint|skeleton|annotation|label)s?"
    r"|data|raw|rgb"
)
_GROUP_NAME = re.compile(
    r"(s|p|sub|subj|subject|person|participant|actor|user|signer|cam|camera|view|day|session|take"
    r"|trial|part|batch|group|fold|split)[ _-]?\d+|\d{4}-\d\d-\d\d"
)

Directories = tuple[str, ...]  # from the root to a clip, exclusive


def parse_subset(name: str) -> str:
    """Return train, val or test for a subset directory's name, else ""."""
    match = _SUBSET_NAME.fullmatch(name.lower())
    return match[1] or match[2] if match else ""


def is_parent_name(name: str) -> bool:
    """Whether `name` denotes a subset or a kind of file, rather than an action."""
    return bool(parse_subset(name) or _WRAPPER_NAME.fullmatch(name.lower()))


def _are_group_names(names: Iterable[str]) -> bool:
    return all(_GROUP_NAME.fullmatch(name.lower()) for name in names)


def find_class_level(root: Path, videos: set[Directories], poses: set[Directories]) -> int:
    """Return the index of the directory level whose names are the classes.

    `videos` and `poses` contain the directories of the clips with and without a video.
    """
    level = 0
    while paths := {path for path in videos | poses if len(path) > level}:
        children: dict[str, set[str]] = {path[level]: set() for path in sorted(paths)}
        for path in paths:
            children[path[level]].update(path[level + 1 : level + 2])
        names = list(children)
        is_nested = all(children.values()) and all(len(path) != level + 1 for path in videos)
        if not (
            all(map(parse_subset, names))
            or (len(names) == 1 and is_parent_name(names[0]))
            or (is_nested and (len(names) == 1 or _are_group_names(names)))
        ):
            video_names = {path[level] for path in videos if len(path) > level}
            _require_class_names(root, children, video_names)
            break
        level += 1
    return level


def _require_class_names(root: Path, children: dict[str, set[str]], video_names: set[str]) -> None:
    """`children` maps each name of a level to its subdirectories that contain clips."""
    names = ", ".join(list(children)[:8])
    for name, subdirectories in children.items():
        # A directory that contains clips directly is a class under any name, such as `train`.
        has_only_poses = bool(video_names) and name not in video_names and not parse_subset(name)
        if is_parent_name(name) and (subdirectories or has_only_poses):
            raise JoloError(
                f"{root}: {name!r} is not a class name, but is one of the directories {names}; "
                "expected only classes or only train, val and test. Pass the directory of the "
                "classes as --root and a pose directory as --poses, or list the clips in clips.csv"
            )
    # Names that recur under several parents may be the classes, or subjects within the classes.
    counts = Counter(name for subdirectories in children.values() for name in subdirectories)
    recurring = sorted(
        name
        for name, count in counts.items()
        if count > 1 and not (is_parent_name(name) or _are_group_names([name]))
    )
    if recurring and all(children.values()):
        raise JoloError(
            f"{root}: the classes may be {names}, or their common subdirectories "
            f"{', '.join(recurring[:8])}. List the clips in clips.csv with `label` and `subject` "
            "columns, or move the clips directly into their class directories"
        )
