"""The training, validation and test subsets of a split. Validation fits the fusion weights."""

import re
from dataclasses import dataclass

from pipeline.errors import JoloError
from pipeline.shards.overlap import (
    collect_spans,
    find_overlapping_ids,
    list_spans,
    parse_id_span,
    remove_person_suffix,
)
from pipeline.shards.reader import Shards
from pipeline.splits import (
    assign_folds,
    find_connected_components,
    parse_splits,
    select_holdout_groups,
)

_MIN_GROUP_COUNT = 4  # with fewer, one group is too large a fraction of the training subset
_TARGET_VALIDATION_CLIP_COUNT = 100  # sufficient to fit a few fusion weights


@dataclass(frozen=True)
class Split:
    name: str
    train_ids: list[str]
    validation_ids: list[str]  # the dataset's val subset, or else a holdout subset of `train`
    test_ids: list[str]  # including the clips that have no features
    leaked_ids: list[
        str
    ]  # removed from `train` and `val`, because a later subset has their content


def list_split_names(shards: Shards) -> list[str]:
    """A clip may be absent from some splits. The first split is the one that follows no other."""
    texts = {shards.entry(clip_id).splits for clip_id in shards.listed_ids}
    name_lists = [list(parse_splits(text)) for text in texts]
    later_names = {name for names in name_lists for name in names[1:]}
    return sorted(set().union(*name_lists), key=lambda name: (name in later_names, name))


def format_fold_name(split_name: str, index: int, fold_count: int) -> str:
    """Name the split whose test subset is one fold of `split_name`'s other two subsets."""
    return f"{split_name}, fold {index + 1} of {fold_count}"


def read_subsets(shards: Shards, name: str | None) -> tuple[str, list[list[str]]]:
    """Return the full name of a split or fold, and its train, val and test ids as listed."""
    if match := re.fullmatch(r"(\S+), fold (\d+) of (\d+)", name or ""):
        train_ids, validation_ids, _ = read_subsets(shards, match[1])[1]
        ids, index = sorted(train_ids + validation_ids), int(match[2]) - 1
        folds = dict(zip(ids, assign_clip_folds(shards, ids, int(match[3])), strict=True))
        return match[0], [
            [i for i in ids if folds[i] != index],
            [],
            [i for i in ids if folds[i] == index],
        ]
    names = list_split_names(shards)
    if name not in names and f"split{name}" in names:
        name = f"split{name}"
    if (name := name or next(iter(names), "")) not in names:
        raise JoloError(
            f"{shards.directory}: has no split {name!r}; expected one of {', '.join(names)}"
        )
    subsets: dict[str, list[str]] = {"train": [], "val": [], "test": []}
    for clip_id in sorted(set(shards.listed_ids) - shards.list_superseded_ids()):
        if subset := parse_splits(shards.entry(clip_id).splits).get(name):
            subsets[subset].append(clip_id)
    return name, list(subsets.values())


def read_split(shards: Shards, name: str | None, holdout_fraction: float) -> Split:
    """Read split `name`, or the dataset's first. `holdout_fraction` is of the training clips.

    The test subset stays whole, and its content is removed from the other two.
    """
    name, (train_ids, validation_ids, test_ids) = read_subsets(shards, name)
    featured_ids = {i for modality in shards.modalities for i in shards.ids_with(modality)}
    spans = collect_spans(shards, test_ids)
    leaked_ids = find_overlapping_ids(shards, validation_ids, spans)
    validation_ids = [i for i in validation_ids if i in featured_ids and i not in leaked_ids]
    spans |= collect_spans(shards, validation_ids)
    leaked_ids |= find_overlapping_ids(shards, train_ids, spans)
    train_ids = [i for i in train_ids if i in featured_ids and i not in leaked_ids]
    if not train_ids:
        cause = (
            f": {len(leaked_ids):,}, such as {min(leaked_ids)}, overlap test or validation clips. "
            "Give each part of a recording one subset"
            if leaked_ids
            else ""
        )
        raise JoloError(f"{shards.directory}: split {name} has no training clips{cause}")
    if holdout_fraction and not validation_ids:
        validation_ids = _select_holdout_ids(shards, train_ids, holdout_fraction)
    return Split(name, train_ids, validation_ids, test_ids, sorted(leaked_ids))


def _group_clips(shards: Shards, ids: list[str], by_subject: bool) -> list[str]:
    """Name each clip's group. Clips of one recording, and optionally subject, share a group."""
    keys = []
    for clip_id in ids:
        subject = shards.entry(clip_id).subject if by_subject else ""
        video = parse_id_span(clip_id)[0].removeprefix("id:")
        # The prefix sorts content keys last, so that a group is named for its subject or video.
        content_keys = (f"\U0010ffff{key}" for key, _, _ in list_spans(shards, clip_id))
        keys.append([subject or video, *content_keys])
    return find_connected_components(keys)


def assign_clip_folds(shards: Shards, ids: list[str], fold_count: int) -> list[int]:
    """Keep subjects whole if there are enough of them, else recordings."""
    for by_subject in (True, False):
        if len(set(groups := _group_clips(shards, ids, by_subject))) >= fold_count:
            return assign_folds(groups, [shards.entry(i).label for i in ids], fold_count)
    raise JoloError(
        f"{shards.directory}: has {len(set(groups))} training recordings; expected at least one "
        f"for each of {fold_count} folds"
    )


def _select_holdout_ids(shards: Shards, ids: list[str], fraction: float) -> list[str]:
    """Hold out whole subjects if possible, else whole videos, else single time ranges."""
    labels = [shards.entry(clip_id).label for clip_id in ids]
    fraction = max(fraction, min(_TARGET_VALIDATION_CLIP_COUNT / len(ids), 0.25))
    ranges = list(map(remove_person_suffix, ids))
    for by_subject in (True, False, None):
        groups = ranges if by_subject is None else _group_clips(shards, ids, by_subject)
        if len(set(groups)) < _MIN_GROUP_COUNT:
            continue
        if holdout := select_holdout_groups(groups, labels, fraction):
            return [i for i, group in zip(ids, groups, strict=True) if group in holdout]
    return []
