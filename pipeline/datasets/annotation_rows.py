"""The clips and splits of a pyskl or mmaction2 annotation pickle."""

from numbers import Integral
from pathlib import Path

from pipeline.datasets.clip_columns import SUBSET_ALIASES, format_split_name, split_words
from pipeline.datasets.clip_csv import ClipRow, ClipTable
from pipeline.errors import JoloError


def read_annotation_rows(path: Path) -> ClipTable:
    """List the clips that are in some split, or all clips if the file defines no split."""
    from pipeline.poses.formats.annotations import load_annotations

    annotations = load_annotations(path)
    splits, unused_keys = _parse_split_lists(path, annotations.splits)
    rows = []
    for name, clip in annotations.clips.items():
        if not isinstance(label := clip.get("label"), Integral | str):
            raise JoloError(f"{path}: clip {name} has label {label!r}; expected one int or string")
        subsets = {split: members[name] for split, members in splits.items() if name in members}
        if subsets or not splits:
            rows.append(
                ClipRow(
                    str(label),
                    poses=path.name,
                    location=f"{path}, clip {name}",
                    name=name,
                    named_splits=subsets,
                )
            )
    listed_names = {name for members in splits.values() for name in members}
    notes = [f"{path}: unused split lists: {', '.join(unused_keys)}"] if unused_keys else []
    if count := len(annotations.clips) - len(rows):
        notes.append(f"{path}: {count:,} clips are in no split and are skipped")
    if names := listed_names - annotations.clips.keys():
        notes.append(
            f"{path}: {len(names):,} clips of the splits have no annotation, such as {min(names)}"
        )
    return rows, tuple(notes)


def _parse_split_lists(
    path: Path, split_lists: dict[str, list[str]]
) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Return {split name: {clip name: subset}}, and the keys that name no subset."""
    lists: dict[str, dict[str, set[str]]] = {}
    unused_keys = []
    for key, names in split_lists.items():
        words = split_words(str(key))
        if subset_words := [word for word in words if word in SUBSET_ALIASES]:
            words.remove(subset_words[-1])
            subsets = lists.setdefault(
                format_split_name(words), {"train": set(), "val": set(), "test": set()}
            )
            subsets[SUBSET_ALIASES[subset_words[-1]]].update(names)
        else:
            unused_keys.append(repr(key))
    if not lists and len(unused_keys) > 1:
        raise JoloError(
            f"{path}: the split keys are {', '.join(unused_keys)}; expected keys such as `train`, "
            "`test1` or `xsub_val`. Rename them"
        )
    splits = {}
    # The first split is the default, so it needs training clips.
    for split, subsets in sorted(lists.items(), key=lambda item: not item[1]["train"]):
        if not subsets["test"]:  # these tools name the test subset `val`
            subsets["test"], subsets["val"] = subsets["val"], set()
        if overlap := subsets["train"] & subsets["test"]:
            raise JoloError(
                f"{path}: split {split} lists {len(overlap):,} clips in both train and test, such "
                f"as {min(overlap)!r}; expected 0. Remove them from one list"
            )
        if members := {name: subset for subset, names in subsets.items() for name in names}:
            splits[split] = members
    return splits, unused_keys
