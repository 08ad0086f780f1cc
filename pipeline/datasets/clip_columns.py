"""Mapping from the column names of a clip table to their meanings."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import JoloError

SUBSET_ALIASES = {
    "train": "train", "training": "train", "test": "test", "testing": "test",
    "val": "val", "valid": "val", "validation": "val",
}  # fmt: skip
DEFAULT_SPLIT = "default"
BOX_FIELDS = ("left", "top", "right", "bottom")
TRACK_ID_PATTERN = re.compile(r"#?(\d{1,9})(?:[.,]0{1,2})?")  # pandas writes 2.0 if a cell is empty

_FILE = "(file|filename|path|filepath)"
_TIME = "(time|timestamp|offset)?"
# Each pattern matches a column name's concatenated words, without a time unit.
_FIELD_PATTERNS = {
    "video": f"videos?({_FILE}|name)?",
    "poses": f"(poses?|keypoints|skeleton){_FILE}|poses",
    "file": f"(clip|relative)?{_FILE}|clip(name)?",  # a video or a pose file
    "label": "(action|activity|class)?labels?|(label|class|action|activity|category)(name)?",
    "subject": "(subject|person|participant|performer|actor|signer|patient)(id|name|number|no)?",
    "split": "(data|dataset)?(split|subset)|set|partition|traintest",
    "start": f"(clip|segment)?({_TIME}(start|begin){_TIME}|onset|tstart)",
    "end": f"(clip|segment)?({_TIME}(end|stop){_TIME}|tend)",
    "duration": "(clip|segment)?duration",
    "track": "track(id)?",
    **{name: f"(b?box)?{name}(px|pixels)?" for name in BOX_FIELDS},
}
_TIME_FIELDS = ("start", "end", "duration")
SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60.0),
}
_FRAME_PATTERN = re.compile(
    r"(frame)?(start|begin|first|end|stop|last)(?(1)|frames?)(index|idx|number|no|id)?"
)


@dataclass(frozen=True)
class Columns:
    fields: dict[str, int]  # a key of _FIELD_PATTERNS -> column index
    splits: dict[str, int]  # split name -> column index
    seconds_per_unit: dict[str, float]  # by field
    notes: tuple[str, ...]  # for the user


def split_words(name: str) -> list[str]:
    """Return the lowercase words and numbers of a name in any case style."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def format_split_name(words: list[str]) -> str:
    """Return `xsub` for [split, xsub], `split1` for [1] and `default` for []."""
    name = "_".join(word for word in words if word not in ("split", "subset"))
    return (
        f"split{int(name)}" if name.isdecimal() else re.sub(r"_(?=\d)", "", name) or DEFAULT_SPLIT
    )


def _parse_column_name(name: str) -> tuple[str, float]:
    """Return the field, or "" if unknown, and the seconds per unit if it is a time."""
    words = split_words(re.sub(r"(?i)\b(h+:)?m+:s+(\.\w+)?", "", name))
    scale = SECONDS_PER_UNIT.get(words[-1]) if words else None
    text = "".join(word for word in words[:-1] if word != "in") if scale else "".join(words)
    for field in _TIME_FIELDS if scale else _FIELD_PATTERNS:
        if re.fullmatch(_FIELD_PATTERNS[field], text):
            return field, scale or 1.0
    return "", 1.0


def is_clip_header(cells: list[str]) -> bool:
    fields = {_parse_column_name(cell)[0] for cell in cells}
    return "label" in fields and not fields.isdisjoint(("video", "poses", "file"))


def resolve_columns(path: Path, header: list[str], rows: list[list[str]]) -> Columns:
    """Assign a column to each field and split. A field's exact name precedes its synonyms."""
    parsed_names = list(map(_parse_column_name, header))
    values = [{row[index].lower() for row in rows} - {""} for index in range(len(header))]
    notes = _resolve_person_columns(path, header, values, parsed_names)
    fields: dict[str, int] = {}
    for field in _FIELD_PATTERNS:
        if (field == "file" and "video" in fields) or (
            field == "duration" and ("end" in fields or "start" not in fields)
        ):
            continue
        indices = [index for index, (name, _) in enumerate(parsed_names) if name == field]
        exact_indices = [index for index in indices if header[index].lower() == field]
        if field == "split":  # `set` may number the sets of an exercise
            indices = [index for index in indices if values[index] & SUBSET_ALIASES.keys()]
        elif field == "file":
            indices = exact_indices = _select_file_columns(path, rows, indices, "poses" in fields)
        for index in exact_indices or indices:
            _assign_column(path, header, fields, field, index)
    splits = {DEFAULT_SPLIT: fields.pop("split")} if "split" in fields else {}
    for index, name in enumerate(header):
        words = split_words(name)
        if match := _FRAME_PATTERN.fullmatch("".join(words)):
            field = "start" if match[2] in ("start", "begin", "first") else "end"
            if values[index] and not (field in fields and values[fields[field]]):
                raise JoloError(
                    f"{path}: column {name!r} counts frames, but clips are cut by time. Add a "
                    f"column `{field}` in seconds: the 0-based frame index / the frame rate"
                )
        elif not parsed_names[index][0] and _is_split_column(words, values[index]):
            _assign_column(path, header, splits, format_split_name(words), index)
    return Columns(fields, splits, {name: parsed_names[i][1] for name, i in fields.items()}, notes)


def _resolve_person_columns(
    path: Path, header: list[str], values: list[set[str]], parsed_names: list[tuple[str, float]]
) -> tuple[str, ...]:
    """Update `parsed_names` for the columns whose meaning depends on others. Return notes.

    `person` is a synonym of `subject`, but holds track ids in a timeline, or beside a subject.
    """
    names = [name for name, _ in parsed_names]
    has_box = bool({"left", "right"} & set(names) and {"top", "bottom"} & set(names))
    if has_box and (missing := [name for name in BOX_FIELDS if name not in names]):
        raise JoloError(
            f"{path}: a box needs the columns {', '.join(BOX_FIELDS)}, in pixels. Add "
            f"{' and '.join(missing)}, or rename the others"
        )
    is_timeline = has_box or "score" in map(str.lower, header)
    for index, name in enumerate(names):
        if name in BOX_FIELDS and not has_box:  # `left` may be a side of the body
            parsed_names[index] = "", 1.0
    for index, name in enumerate(header):
        has_ids = not values[index] or any(map(TRACK_ID_PATTERN.fullmatch, values[index]))
        if name.lower() != "person" or "track" in names or not has_ids:
            continue
        if is_timeline or names.count("subject") > 1:
            parsed_names[index] = "track", 1.0
        elif values[index]:
            return (
                f"{path}: column {name!r} is read as `subject`. For track ids, name it `track`",
            )
    return ()


def _select_file_columns(
    path: Path, rows: list[list[str]], indices: list[int], has_poses: bool
) -> list[int]:
    """If a generic column such as `filename` has alternatives, require it to name some file."""
    if len(indices) == 1 and not has_poses:
        return indices
    existing_indices = [
        index
        for index in indices
        if any(
            row[index] and os.path.exists(path.parent / row[index].replace("\\", "/"))
            for row in rows
        )
    ]
    return existing_indices if has_poses else existing_indices or indices


def _is_split_column(words: list[str], values: set[str]) -> bool:
    if re.fullmatch(r"split\d+|(split)?x(sub|view|set)(split)?", "".join(words)):
        return True
    subsets = {SUBSET_ALIASES.get(value) for value in values}
    if "split" in words or "subset" in words:
        return any(subsets)
    return bool(words) and all(subsets) and subsets > {"train"}


def _assign_column(
    path: Path, header: list[str], columns: dict[str, int], name: str, index: int
) -> None:
    if (other_index := columns.setdefault(name, index)) != index:
        raise JoloError(
            f"{path}: duplicate column: {header[other_index]!r} and {header[index]!r} both mean "
            f"`{name}`; expected one. Remove or rename the other"
        )
