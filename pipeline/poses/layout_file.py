"""Lookup of built-in layouts by name, and parsing of custom layouts from YAML or JSON."""

from pathlib import Path

import yaml

from pipeline.errors import JoloError
from pipeline.poses.layouts import LAYOUTS, Layout
from pipeline.utils import limits


def find_layout(name: str | Path | Layout) -> Layout:
    if isinstance(name, Layout):
        return name
    if str(name).lower() in LAYOUTS:
        return LAYOUTS[str(name).lower()]
    if not Path(name).is_file():
        raise JoloError(f"unknown layout {name}; expected a file or one of {', '.join(LAYOUTS)}")
    return _read_layout(Path(name))


def _read_layout(path: Path) -> Layout:
    try:
        # BaseLoader keeps every scalar as a string, so a joint may be named `on` or `1`.
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
        joints = tuple(joint.strip() for joint in content["joints"])
        bones = [(first.strip(), second.strip()) for first, second in content["bones"]]
        center, name = content.get("centre", joints[0]).strip(), content.get("name", path.stem)
    except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise JoloError(
            f"{path}: expected `joints`, a list of names, and `bones`, a list of pairs of them "
            f"({type(error).__name__}: {error})"
        ) from error
    limits.require_within_limit(path, "joints", len(joints), limits.MAX_JOINT_COUNT)
    if unknown := set(content) - {"name", "joints", "bones", "centre"}:
        raise JoloError(f"{path}: unknown keys {sorted(unknown)}; see docs/pose-files.md")
    if not isinstance(name, str) or name in LAYOUTS:
        raise JoloError(f"{path}: `name` is {name!r}; expected a non-built-in layout name")
    if len(set(joints)) != len(joints) or len(joints) < 2:
        raise JoloError(f"{path}: expected two or more unique names in `joints`, got {joints}")
    if unknown := {center, *(joint for bone in bones for joint in bone)} - set(joints):
        raise JoloError(f"{path}: {', '.join(sorted(unknown))} is not in `joints`")

    parents, queue = {center: center}, [center]
    for joint in queue:
        for bone in bones:
            for source, target in (bone, bone[::-1]):
                if source == joint and target not in parents:
                    parents[target] = joint
                    queue.append(target)
    if disconnected := [joint for joint in joints if joint not in parents]:
        raise JoloError(f"{path}: `bones` has no path from {center} to {', '.join(disconnected)}")
    return Layout(name, joints, tuple(joints.index(parents[joint]) for joint in joints))
