"""Kinetics-400 (Kay et al. 2017) with the Kinetics-Skeleton poses of Yan, Xiong and Lin (2018)."""

import json
import os
import re
from pathlib import Path

from pipeline.config import COLOR_MODALITIES, FeatureConfig
from pipeline.datasets.options import DatasetOptions
from pipeline.datasets.types import Clip, ClipSources, Dataset
from pipeline.errors import JoloError, NoPersonError, VideoError
from pipeline.poses.layouts import LAYOUTS
from pipeline.utils.files import VIDEO_SUFFIXES, walk_directory
from pipeline.utils.tables import read_lines

# Published results are measured on `val`.
_SUBSETS_BY_DIRECTORY = {"kinetics_train": "train", "kinetics_val": "test"}
_TIME_RANGE_PATTERN = re.compile(r"_\d+_\d+$")
_LABEL_PATTERN = re.compile(rb'"label"\s*:\s*("(?:[^"\\]|\\.)*")')


def load_kinetics(options: DatasetOptions) -> Dataset:
    skeletons: dict[str, tuple[str, str]] = {}  # clip id -> (path, subset)
    videos: dict[str, str] = {}
    labels: dict[str, str] = {}
    class_names: list[str] = []
    for directory, _, files in walk_directory(options.root):
        subset = _SUBSETS_BY_DIRECTORY.get(os.path.basename(directory))
        for name in files:
            stem, suffix = os.path.splitext(name)
            if subset and suffix == ".json":
                skeletons[stem] = (f"{directory}/{name}", subset)
            elif suffix.lower() in VIDEO_SUFFIXES:
                # A YouTube id has 11 characters, and its end may match the time range pattern.
                clip_id = stem if len(stem) <= 11 else _TIME_RANGE_PATTERN.sub("", stem)
                videos[clip_id] = f"{directory}/{name}"
            elif re.fullmatch(r"kinetics_\w+_label\.json", name):
                labels |= _read_labels(Path(directory, name))
            elif name == "label_name.txt":
                class_names = _read_class_names(Path(directory, name))

    clips = []
    for name, (path, subset) in skeletons.items():
        label = labels.get(name) or _read_embedded_label(path)
        sources = ClipSources(name, poses=path, video=videos.get(name))
        reason = "" if label else f"{path}: no label in this file or in a label file"
        clips.append(Clip(name, label, sources, f"official={subset}", exclusion_reason=reason))
    class_names += sorted({clip.label for clip in clips if clip.label} - set(class_names))
    unmatched = {"labeled clips": labels.keys(), "videos": videos.keys()}
    notes = tuple(
        f"{len(ids - skeletons.keys()):,} {description} have no skeleton file and are skipped"
        for description, ids in unmatched.items()
        if ids - skeletons.keys()
    )
    settings = FeatureConfig(
        "kinetics400",
        LAYOUTS["openpose18"],
        dimensions=2,
        poses_by_time=True,
        skeleton_size=(340, 256),
    )
    expected_errors = (NoPersonError, VideoError)
    return Dataset(settings, tuple(class_names), clips, COLOR_MODALITIES, expected_errors, notes)


def _read_class_names(path: Path) -> list[str]:
    names = list(filter(None, map(str.strip, read_lines(path))))
    if not names or len(set(names)) != len(names):
        raise JoloError(
            f"{path}: {len(set(names))} distinct names in {len(names)} lines; expected one line "
            "per class. Restore the file, or delete it to sort the classes by name"
        )
    return names


def _read_labels(path: Path) -> dict[str, str]:
    try:
        entries = json.loads(path.read_bytes())
        return {clip_id: entry.get("label", "") for clip_id, entry in entries.items()}
    except (ValueError, AttributeError) as error:
        raise JoloError(f"{path}: not a Kinetics-Skeleton label file: {error}") from error


def _read_embedded_label(path: str) -> str:
    """Return a skeleton file's label by regex search, which avoids parsing its coordinates."""
    content = Path(path).read_bytes()
    match = _LABEL_PATTERN.match(content, max(content.find(b'"label"'), 0))
    return json.loads(match[1]) if match else ""
