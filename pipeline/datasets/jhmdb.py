"""JHMDB (Jhuang et al. 2013), a subset of HMDB51 (Kuehne et al. 2011), from its videos."""

import os
import re
from dataclasses import replace
from pathlib import Path

from pipeline.datasets.clip_csv import ClipRow, read_clip_csv
from pipeline.datasets.custom import create_dataset
from pipeline.datasets.options import DatasetOptions
from pipeline.datasets.types import Dataset
from pipeline.errors import JoloError
from pipeline.utils.files import walk_directory
from pipeline.utils.tables import read_lines

_SPLIT_FILE_PATTERN = re.compile(r"(.+)_test_(split[123])\.txt")
_SPLIT_LINE_PATTERN = re.compile(r"(.+\.avi)\s+([012])", re.IGNORECASE)
_SUBSETS = {"0": "", "1": "train", "2": "test"}  # HMDB51's files mark unused clips with 0
# Visible body parts, camera motion, person count, viewpoint, quality and clip index.
_META_TAG_PATTERN = r"_[a-z]+_[a-z]+_np\d+_[a-z]+_[a-z]+_\d+"


def load_jhmdb(options: DatasetOptions) -> Dataset:
    root = options.root
    directories: dict[str, str] = {}  # CLASS/NAME.avi -> the directory that contains CLASS
    split_paths, table_paths = [], []
    for directory, subdirectories, files in walk_directory(root):
        # Sub-JHMDB is another protocol, on 12 of the classes.
        subdirectories[:] = [name for name in subdirectories if name != "sub_splits"]
        parent, label = os.path.split(directory)
        for name in files:
            if _SPLIT_FILE_PATTERN.fullmatch(name):
                split_paths.append(Path(directory, name))
            elif name.lower() == "splits.csv":
                table_paths.append(Path(directory, name))
            elif name.lower().endswith(".avi"):
                other = directories.setdefault(f"{label}/{name}", parent)
                if other != parent:
                    raise JoloError(
                        f"{label}/{name}: found in both {other} and {parent}; expected one copy. "
                        "Remove the other from --root"
                    )
    if not directories or not (split_paths or table_paths):
        raise JoloError(
            f"{root}: contains {len(directories)} videos and {len(split_paths + table_paths)} "
            "split files; expected CLASS/NAME.avi, and CLASS_test_split1.txt or splits.csv. "
            "See docs/datasets.md"
        )
    listed_rows, notes = (
        (_read_split_files(split_paths), ()) if split_paths else read_clip_csv(table_paths[0])
    )
    # A listed clip whose video is missing stays in the dataset, so that it counts as a failure.
    default_directory = next(iter(directories.values()))
    rows = []
    for row in listed_rows:
        if not (row.split or row.named_splits):
            raise JoloError(f"{row.location}: no split; expected the columns split1 to split3")
        parent, name = os.path.split(row.video)
        if parent and os.path.basename(parent) != row.label:
            raise JoloError(
                f"{row.location}: label is {row.label!r}; expected {os.path.basename(parent)!r}, "
                "the video's directory. Correct the row"
            )
        video = f"{row.label}/{name}"
        rows.append(
            replace(
                row,
                video=video,
                subject=get_source_video(name, row.label),
                named_splits=dict(sorted(row.named_splits.items())),
                directory=directories.get(video, default_directory),
            )
        )
    if unlisted := directories.keys() - {row.video for row in rows}:
        notes += (
            f"{len(unlisted):,} videos are in no split and are skipped, such as {min(unlisted)}",
        )
    return create_dataset("jhmdb", root, rows, options, notes)


def get_source_video(file_name: str, label: str) -> str:
    """Return the name of the video that HMDB51 cut a clip from."""
    stem = os.path.splitext(file_name)[0]
    return re.sub(f"(_{re.escape(label)})?{_META_TAG_PATTERN}$", "", stem)


def _read_split_files(paths: list[Path]) -> list[ClipRow]:
    rows: dict[tuple[str, str], ClipRow] = {}
    split_names = set()
    for path in paths:
        label, split = _SPLIT_FILE_PATTERN.findall(path.name)[0]
        split_names.add(split)
        for line_number, line in enumerate(map(str.strip, read_lines(path)), 1):
            if not line or (line[0] == "#" and ".avi" not in line):  # a name may start with #
                continue
            location = f"{path}, line {line_number}"
            if not (match := _SPLIT_LINE_PATTERN.fullmatch(line)):
                raise JoloError(
                    f"{location}: {line[:200]!r}; expected `NAME.avi 1` (train) or `NAME.avi 2` "
                    "(test). Restore the official file"
                )
            name, subset = match[1], _SUBSETS[match[2]]
            row = rows.setdefault((label, name), ClipRow(label, name, location=location))
            if (other := row.named_splits.setdefault(split, subset)) != subset:
                raise JoloError(
                    f"{location}: {split} lists {name} in both {other or 'no subset'} and "
                    f"{subset or 'no subset'}; expected one. Restore the official file"
                )
    for row in rows.values():
        if missing := split_names - row.named_splits.keys():
            raise JoloError(
                f"{row.location}: {row.video} is not in {row.label}_test_{min(missing)}.txt; "
                "expected each clip in every split file of its class. Restore the official file"
            )
    return [
        replace(row, named_splits=subsets)
        for row in rows.values()
        if (subsets := {split: subset for split, subset in row.named_splits.items() if subset})
    ]
