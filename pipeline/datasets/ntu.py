"""NTU RGB+D 60 and 120 (Shahroudy et al. 2016, Liu et al. 2019), from the extracted archives."""

import os
import re
from importlib import resources
from pathlib import Path

from pipeline.config import MODALITIES, FeatureConfig
from pipeline.datasets.options import DatasetOptions
from pipeline.datasets.types import Clip, ClipSources, Dataset
from pipeline.errors import JoloError, NoPersonError
from pipeline.poses.layouts import LAYOUTS
from pipeline.utils.files import VIDEO_SUFFIXES, walk_directory

_SAMPLE_PATTERN = re.compile(r"S(\d{3})C(\d{3})P(\d{3})R\d{3}A(\d{3})")
_TRAINING_SUBJECTS = frozenset((
    1, 2, 4, 5, 8, 9, 13, 14, 15, 16, 17, 18, 19, 25, 27, 28, 31, 34, 35, 38, 45, 46, 47, 49, 50,
    52, 53, 54, 55, 56, 57, 58, 59, 70, 74, 78, 80, 81, 82, 83, 84, 85, 86, 89, 91, 92, 93, 94, 95,
    97, 98, 100, 103,
))  # fmt: skip


def _parse_sample_name(sample: str) -> list[int]:
    """Return the setup, camera, subject and action numbers."""
    return [int(sample[start : start + 3]) for start in (1, 5, 9, 17)]


def format_splits(sample: str, class_count: int) -> str:
    setup, camera, subject, _ = _parse_sample_name(sample)
    is_training = {"xsub": subject in _TRAINING_SUBJECTS}
    is_training |= {"xview": camera != 1} if class_count == 60 else {"xset": setup % 2 == 0}
    return " ".join(f"{name}={'train' if train else 'test'}" for name, train in is_training.items())


def load_ntu(options: DatasetOptions, class_count: int) -> Dataset:
    class_file = resources.files(__package__) / "ntu_classes.txt"
    class_names = class_file.read_text("utf-8").splitlines()
    skeletons: dict[str, str] = {}
    videos: dict[str, str] = {}
    depths: dict[str, str] = {}
    excluded: set[str] = set()
    for directory, directories, files in walk_directory(options.root):
        for name in filter(_SAMPLE_PATTERN.fullmatch, directories):
            is_preferred = name not in depths or "masked" in os.path.basename(directory)
            if is_preferred and "depth" in os.path.relpath(directory, options.root).lower():
                depths[name] = f"{directory}/{name}"
        directories[:] = [name for name in directories if not _SAMPLE_PATTERN.match(name)]
        for name in files:
            if _SAMPLE_PATTERN.match(name):
                sample, suffix = name[:20], name[20:].lower()
                if suffix == ".skeleton":
                    skeletons[sample] = f"{directory}/{name}"
                elif suffix.removeprefix("_rgb") in VIDEO_SUFFIXES:
                    videos[sample] = f"{directory}/{name}"
            elif re.search(r"missing.*skeletons.*\.txt$", name, re.IGNORECASE):
                excluded |= _read_excluded_samples(Path(directory, name))
    anchors = _find_pose_files(options.poses) if options.poses else {}

    clips = []
    for sample in skeletons.keys() | videos.keys():
        _, _, subject, action = _parse_sample_name(sample)
        if 1 <= action <= class_count:
            poses, video, depth = skeletons.get(sample), videos.get(sample), depths.get(sample)
            sources = ClipSources(sample, poses, video, depth, anchors.get(sample))
            label, splits = class_names[action - 1], format_splits(sample, class_count)
            reason = "on NTU's list of missing skeletons" if sample in excluded else ""
            clip = Clip(sample, label, sources, splits, f"P{subject:03}", exclusion_reason=reason)
            clips.append(clip)
    settings = FeatureConfig(
        f"ntu{class_count}",
        LAYOUTS["kinect25"],
        dimensions=3,
        anchor_poses=bool(options.poses),
        patch_size=32,
        patch_frame_height=1080,
    )
    classes = tuple(class_names[:class_count])
    return Dataset(settings, classes, clips, tuple(MODALITIES), (NoPersonError,))


def _read_excluded_samples(path: Path) -> set[str]:
    text = path.read_text("utf-8-sig", errors="replace")  # only the ASCII sample names are used
    if samples := {match[0] for match in _SAMPLE_PATTERN.finditer(text)}:
        return samples
    raise JoloError(
        f"{path}: lists no sample; expected names such as S001C002P005R002A008 in UTF-8. "
        "Restore the file, or delete it to keep every sample"
    )


def _find_pose_files(root: Path) -> dict[str, str]:
    """Map each sample name to the pose file or OpenPose directory whose name starts with it."""
    if root.is_file():
        from pipeline.poses.formats.annotations import load_annotations

        return dict.fromkeys(load_annotations(root).clips, str(root))
    pose_paths = {}
    for directory, directories, files in walk_directory(root):
        for name in (*directories, *(name for name in files if name.endswith((".json", ".npz")))):
            if _SAMPLE_PATTERN.match(name):
                is_per_frame = name.endswith("_keypoints.json")
                pose_paths[name[:20]] = directory if is_per_frame else f"{directory}/{name}"
        directories[:] = [name for name in directories if not _SAMPLE_PATTERN.match(name)]
    if not pose_paths:
        raise JoloError(f"{root}: no pose file name starts with an NTU sample name. Check --poses")
    return pose_paths
