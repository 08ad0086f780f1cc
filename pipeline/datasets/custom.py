"""Custom datasets: `clips.csv`, one directory per class, or an annotation pickle."""

import os
import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path

from pipeline.config import COLOR_MODALITIES, FeatureConfig
from pipeline.datasets.annotation_rows import read_annotation_rows
from pipeline.datasets.clip_columns import DEFAULT_SPLIT
from pipeline.datasets.clip_csv import ClipRow, ClipTable, read_clip_csv
from pipeline.datasets.discovery import scan_class_directories
from pipeline.datasets.duplicates import hash_duplicate_candidates
from pipeline.datasets.options import DatasetOptions
from pipeline.datasets.pose_sources import (
    find_poses_in_directory,
    find_sidecar_poses,
    remove_suffix,
)
from pipeline.datasets.types import Clip, ClipRange, ClipSources, Dataset
from pipeline.errors import JoloError
from pipeline.poses.estimators import DEFAULT_ESTIMATOR, get_estimator
from pipeline.poses.layouts import Layout
from pipeline.splits import find_connected_components, parse_splits, select_holdout_groups
from pipeline.utils.files import get_natural_sort_key

_TEST_FRACTION = 0.2


def load_custom(options: DatasetOptions) -> Dataset:
    root, (rows, notes) = _read_rows(options.root, options.poses)
    _require_consistent_spelling(rows)
    return create_dataset("custom", root, rows, options, notes)


def create_custom_settings(name: str, layout: Layout, dimensions: int) -> FeatureConfig:
    """Estimated joints are imprecise, so the patches are larger and steadier than the paper's."""
    return FeatureConfig(
        name, layout, dimensions, patch_scale=2, patch_smoothing=0.07, keep_mean_flow=True
    )


def create_dataset(
    name: str, root: Path, rows: list[ClipRow], options: DatasetOptions, notes: tuple[str, ...]
) -> Dataset:
    """Resolve each row's sources and splits. Poses are estimated for a video that has none."""
    row_splits, split_notes = _assign_subsets(root, rows)
    clips: dict[str, Clip] = {}
    for row, subsets in zip(rows, row_splits, strict=True):
        splits = " ".join(f"{split}={subset}" for split, subset in subsets.items())
        clip = _create_clip(root / row.directory, row, splits, options.poses)
        if (other := clips.setdefault(clip.id, clip)) == clip:
            continue
        for split, subset in parse_splits(other.splits).items():
            if other.sources == clip.sources and subsets.get(split, subset) != subset:
                raise JoloError(
                    f"{row.location}: split {split} lists {clip.id!r} in both {subset} and "
                    f"{subsets[split]}; expected one subset. Remove one row"
                )
        remedy = "Rename one clip"
        if other.sources == clip.sources:
            remedy = "Remove one row, or give each row its own person in a `track` column"
        raise JoloError(f"{row.location}: duplicate clip id {clip.id!r}. {remedy}")
    classes = tuple(sorted({row.label for row in rows}, key=lambda n: (get_natural_sort_key(n), n)))
    sorted_clips = sorted(clips.values(), key=lambda clip: clip.id)
    settings = create_custom_settings(name, *_infer_skeleton_format(sorted_clips, options))
    from pipeline.poses.estimators.record import read_estimation_record

    # Prediction must use the estimator with which `pose` wrote the dataset's files.
    pose_path = next((clip.sources.poses for clip in sorted_clips if clip.sources.poses), "")
    if record := read_estimation_record(Path(pose_path)):
        settings = replace(settings, estimator=record.estimator.partition("-")[0])
    return Dataset(
        settings,
        classes,
        sorted_clips,
        COLOR_MODALITIES,
        notes=notes + split_notes,
        default_modalities=("jfp", "frames"),
    )


def _read_rows(root: Path, poses: Path | None) -> tuple[Path, ClipTable]:
    if root.is_file():
        read = read_annotation_rows if root.suffix == ".pkl" else read_clip_csv
        return root.parent, read(root)
    for path in root.iterdir():
        if path.name.lower() == "clips.csv":
            return root, read_clip_csv(path)
    (rows, notes), pickle_paths = scan_class_directories(root, poses), list(root.glob("*.pkl"))
    if not rows and len(pickle_paths) == 1:
        return root, read_annotation_rows(pickle_paths[0])
    return root, (rows, notes)


def _require_consistent_spelling(rows: list[ClipRow]) -> None:
    for column in ("label", "subject"):
        spellings: dict[str, str] = {}
        for row in rows:
            name = getattr(row, column)
            key = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
            if (other := spellings.setdefault(key, name)) != name:
                raise JoloError(
                    f"{row.location}: {column} {name!r} differs from {other!r} only in case, "
                    "character width or a final period. Use one spelling"
                )


def _assign_subsets(
    root: Path, rows: list[ClipRow]
) -> tuple[list[dict[str, str]], tuple[str, ...]]:
    """Return each row's {split name: subset}, and notes for the user."""
    row_splits = [
        ({DEFAULT_SPLIT: row.split} if row.split else {}) | row.named_splits for row in rows
    ]
    if not any(row_splits):
        return _generate_split(root, rows)
    if not all(row_splits):
        location = rows[row_splits.index({})].location
        raise JoloError(f"{location}: no split specified. Set it for all clips or for none")
    notes: tuple[str, ...] = ()
    for split in dict.fromkeys(split for subsets in row_splits for split in subsets):
        subset_names = {subsets.get(split) for subsets in row_splits}
        if "test" in subset_names:
            continue
        effect = "`val` is used as one" if "val" in subset_names else "accuracy cannot be measured"
        notes += (f"Split {split} has no `test` subset, so {effect}",)
        for subsets in row_splits:
            if subsets.get(split) == "val":
                subsets[split] = "test"
    return row_splits, notes


def _generate_split(
    root: Path, rows: list[ClipRow]
) -> tuple[list[dict[str, str]], tuple[str, ...]]:
    """Hold out test clips. Clips with a common subject, file or file content share a subset."""
    files = [f"file {row.name or os.path.normpath(row.video or row.poses)}" for row in rows]
    # The leading space sorts subject keys first, so that adding clips does not rename their groups.
    subjects = [[f" subject {row.subject}"] if row.subject else [] for row in rows]
    keys = [[*subject, file] for subject, file in zip(subjects, files, strict=True)]
    paths = ["" if row.name else _resolve_path(root, row.video or row.poses) for row in rows]
    digests = hash_duplicate_candidates(filter(None, paths))
    for row_keys, path in zip(keys, paths, strict=True):
        if path in digests:  # this key sorts last, so it never names a group
            row_keys.append(f"sha256 {digests[path]}")
    groups = find_connected_components(keys)
    test_groups = select_holdout_groups(groups, [row.label for row in rows], _TEST_FRACTION)
    notes: tuple[str, ...] = ()
    if not test_groups:
        notes = ("No subject or distinct video can be held out for testing; add a `split` column",)
    subsets = ["test" if group in test_groups else "train" for group in groups]
    return [{DEFAULT_SPLIT: subset} for subset in subsets], notes


def _resolve_path(root: Path, relative: str) -> str:
    """Return the absolute path in the Unicode normalization form that exists, if any does."""
    spellings = [relative, *(unicodedata.normalize(form, relative) for form in ("NFC", "NFD"))]
    paths = [os.path.normpath(os.path.join(root, spelling)) for spelling in spellings]
    return next(filter(os.path.exists, paths), paths[0])


def _create_clip(root: Path, row: ClipRow, splits: str, pose_directory: Path | None) -> Clip:
    path = os.path.normpath(row.video or row.poses).removesuffix("/alphapose-results.json")
    clip_id = row.name or unicodedata.normalize("NFC", remove_suffix(path))
    name = row.name or os.path.basename(remove_suffix(path))
    video = _resolve_path(root, row.video) if row.video else None
    poses = _resolve_path(root, row.poses) if row.poses else None
    if video and not poses and pose_directory:
        poses = find_poses_in_directory(pose_directory, path)
    elif video and not poses:
        poses = find_sidecar_poses(video)
    track_ids = None if row.track_id is None else (row.track_id,)
    time_range, person = (
        ClipRange(row.start or 0, row.end, track_ids, row.box),
        track_ids or row.box,
    )
    if row.start or row.end or person:
        clip_id += f"@{time_range.start:.10g}-" + ("" if row.end is None else f"{row.end:.10g}")
    if person:
        clip_id += "#" + "_".join(f"{value:.10g}" for value in person)
    sources = ClipSources(name, poses, video, estimate_poses=not poses and not pose_directory)
    return Clip(clip_id, row.label, sources, splits, row.subject, time_range)


def _infer_skeleton_format(clips: list[Clip], options: DatasetOptions) -> tuple[Layout, int]:
    """Return (layout, dimensions) by majority of three pose files. `options.layout` overrides."""
    from pipeline.poses.formats.options import PoseReadOptions
    from pipeline.poses.formats.reader import read_poses
    from pipeline.poses.layout_file import find_layout

    layout = find_layout(options.layout) if options.layout else None
    read_options = PoseReadOptions(layout, options.pose_size)
    formats: Counter[tuple[Layout, int]] = Counter()
    errors = []
    for sources in dict.fromkeys(clip.sources for clip in clips if clip.sources.poses):
        try:
            poses = read_poses(Path(sources.poses or ""), replace(read_options, name=sources.name))
            formats[layout or poses.layout, 2 if poses.keypoints_3d is None else 3] += 1
        except JoloError as error:
            errors.append(error)
        if formats.total() == 3:
            break
    if formats:
        return formats.most_common(1)[0][0]
    if errors and not any(clip.sources.estimate_poses for clip in clips):
        raise JoloError(f"no pose file is readable. First error: {errors[0]}")
    return layout or get_estimator(options.estimator or DEFAULT_ESTIMATOR).layout, 2
