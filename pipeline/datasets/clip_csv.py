"""Parser for `clips.csv`."""

import math
import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.datasets.clip_columns import (
    BOX_FIELDS,
    SECONDS_PER_UNIT,
    SUBSET_ALIASES,
    TRACK_ID_PATTERN,
    Columns,
    is_clip_header,
    resolve_columns,
)
from pipeline.errors import JoloError
from pipeline.poses.formats import POSE_FORMATS
from pipeline.utils.tables import parse_number, read_table


@dataclass(frozen=True)
class ClipRow:
    label: str
    video: str = ""
    poses: str = ""
    subject: str = ""
    split: str = ""  # the subset in the split named `default`
    start: float | None = None
    end: float | None = None
    location: str = ""  # prefix for error messages
    name: str = ""  # the clip's key in a multi-clip pose file
    named_splits: dict[str, str] = field(default_factory=dict, hash=False)  # split name -> subset
    directory: str = ""  # what `video` and `poses` are relative to, if not the dataset's root
    track_id: int | None = None
    box: tuple[float, float, float, float] | None = None


type ClipTable = tuple[list[ClipRow], tuple[str, ...]]  # rows, and notes for the user


def normalize_text(text: str) -> str:
    """Collapse whitespace and apply Unicode NFC, so that identical-looking strings are equal."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def read_clip_csv(path: Path) -> ClipTable:
    expected_header = "a header with `label`, and `video` or `poses` or both,"
    table = read_table(path, is_clip_header, expected_header=expected_header)
    records = list(table.rows)
    columns = resolve_columns(path, table.header, [cells for _, cells in records])
    rows = [
        _parse_row(f"{path}, line {line_number}", table.header, cells, columns)
        for line_number, cells in records
    ]
    used_indices = {*columns.fields.values(), *columns.splits.values()}
    unused_names = [
        repr(name) if name else f"number {index + 1}"
        for index, name in enumerate(table.header)
        if index not in used_indices and (name or any(cells[index] for _, cells in records))
    ]
    notes = (f"{path}: unused columns: {', '.join(unused_names)}",) if unused_names else ()
    return rows, columns.notes + notes


def _parse_row(location: str, header: list[str], cells: list[str], columns: Columns) -> ClipRow:
    values = {name: cells[index] for name, index in columns.fields.items()}
    video, poses, file, label, subject = (
        values.get(name, "") for name in ("video", "poses", "file", "label", "subject")
    )
    if os.path.splitext(file)[1].lower() in POSE_FORMATS:
        poses = poses or file
    elif file != poses:
        video = video or file
    if not (video or poses) or not label:
        raise JoloError(
            f"{location}: expected a label, and a video or poses, but got {label!r:.80} and "
            f"{video or poses!r:.80}. Complete or delete the row"
        )
    if "\0" in label + video + poses + subject:
        raise JoloError(f"{location}: a cell contains a NUL character. Remove it")
    if "\n" in label + video + poses:
        raise JoloError(f"{location}: a cell spans multiple lines. Check for an unclosed quote")
    subsets = {}
    for split, index in columns.splits.items():
        if subset := SUBSET_ALIASES.get(cells[index].lower()):
            subsets[split] = subset
        elif cells[index]:
            raise JoloError(
                f"{location}: {header[index]} is {cells[index]!r}; expected train, val or test"
            )
    start, end, duration = (
        _parse_time(location, values.get(name, ""), columns.seconds_per_unit.get(name, 1))
        for name in ("start", "end", "duration")
    )
    if duration is not None:
        end = round((start or 0) + duration, 9)
    if end is not None and end <= (start or 0):
        raise JoloError(f"{location}: end={end:g} s must be greater than start={start or 0:g} s")
    video, poses = video.replace("\\", "/"), poses.replace("\\", "/")
    label, subject = normalize_text(label), normalize_text(subject)
    return ClipRow(
        label, video, poses, subject, "", start, end, location, named_splits=subsets,
        track_id=_parse_track_id(location, values.get("track", "")),
        box=_parse_box(location, [values.get(name, "") for name in BOX_FIELDS]),
    )  # fmt: skip


def _parse_track_id(location: str, text: str) -> int | None:
    if match := TRACK_ID_PATTERN.fullmatch(text):
        return int(match[1])
    if text:
        raise JoloError(
            f"{location}: invalid track id {text!r:.80}; expected an integer of at least 0, as "
            "`show` draws it. If the column is not a track id, rename it"
        )
    return None


def _parse_box(location: str, texts: list[str]) -> tuple[float, float, float, float] | None:
    if not any(texts):
        return None
    for text in texts:
        if re.fullmatch(r"[1-8],\d{3}", text):
            raise JoloError(
                f"{location}: {text} is ambiguous (thousands or a decimal). Write pixels without "
                "a thousands separator"
            )
    with suppress(ValueError):
        left, top, right, bottom = map(parse_number, map(_remove_group_separators, texts))
        if -1e6 < left < right < 1e6 and -1e6 < top < bottom < 1e6:
            return left, top, right, bottom
    raise JoloError(
        f"{location}: invalid box {texts!r:.120}; expected four numbers in pixels, with left < "
        "right and top < bottom, or four empty cells"
    )


def _remove_group_separators(number: str) -> str:
    """A digit group separator is whitespace, is repeated, or differs from the decimal separator."""
    match = re.fullmatch(r"[1-9]\d{0,2}([.,\s])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?", number)
    if match and (match[1].isspace() or match[2] or match[3]):
        return number.replace(match[1], "")
    return number


def _parse_time(location: str, text: str, seconds_per_unit: float) -> float | None:
    """Return the seconds of a number of units or of [H:]M:S, or None for empty `text`."""
    if not text:
        return None
    number = text
    if (match := re.fullmatch(r"(.*\d)\s*([a-z]+)", text)) and match[2] in SECONDS_PER_UNIT:
        number, seconds_per_unit = match[1], SECONDS_PER_UNIT[match[2]]
    ambiguous_pattern = r"[1-9]\d{0,2}[.,]\d{3}" if seconds_per_unit < 1 else r"[1-9]\d?,\d{3}"
    if re.fullmatch(ambiguous_pattern, number):
        raise JoloError(
            f"{location}: {text} is ambiguous (thousands or a decimal). Write seconds with a "
            "decimal point, or whole milliseconds without a separator"
        )
    number = _remove_group_separators(number)
    # Spreadsheets export a typed 1:30 as 1:30:00, which is reported later as past the video's end.
    if re.fullmatch(r"(\d+:){0,2}(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", number):
        parts = reversed(number.split(":"))
        seconds = sum(parse_number(part) * 60**power for power, part in enumerate(parts))
        if seconds_per_unit != 1 and ":" not in number:
            seconds = round(seconds * seconds_per_unit, 9)
        if math.isfinite(seconds):
            return seconds
    raise JoloError(
        f"{location}: invalid time {text!r}; expected a number (83.5) or M:S (1:23.5). "
        "If the column is not a time within the video, rename it"
    )
