"""Pose tables: DeepLabCut's, and landmark tables with a row per person or a row per joint."""

import re
from array import array
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from pipeline.errors import JoloError, NoPersonError
from pipeline.poses.formats.joint_names import match_joint_names
from pipeline.poses.formats.landmarks import build_landmark_sequence
from pipeline.poses.formats.options import PoseReadOptions
from pipeline.poses.layouts import Layout
from pipeline.poses.sequence import PoseSequence, group_detections_by_frame, require_pose_shape
from pipeline.utils import limits
from pipeline.utils.tables import Table, parse_number, read_lines, read_table
from pipeline.utils.watchdog import send_heartbeat

_FIELD = r"(?P<field>[xyz]|v|vis|visibility|score|conf|confidence|likelihood)"
_COLUMN_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_FIELD}[ _.-]?(?P<joint>\d+)",  # x0
        rf"(?P<joint>.+?)(?:[ _.-]|(?<=\d)){_FIELD}",  # nose_x, landmark_0_x
        rf"{_FIELD}[ _.-](?P<joint>.+)",  # x_nose
        rf"{_FIELD}(?P<joint>)",  # x, in a table with a row per joint
    )
]
_FRAME_COLUMN = r"frames?[ _]?(id|idx|index|no|num|number)?"
_JOINT_COLUMN = r"(landmark|joint|keypoint|body[ _]?part)[ _]?(id|idx|index|name)?"
_PERSON_COLUMN = r"(person|pose|track)[ _]?(id|idx|index)?"
_MISSING_VALUES = ("na", "n/a", "#n/a", "none", "null")

_Columns = dict[str, dict[str, int]]  # joint name -> x, y, z or score -> column index


def read_csv_poses(path: Path, options: PoseReadOptions) -> PoseSequence:
    table = read_table(
        path,
        lambda cells: _is_deeplabcut(cells) or bool(_parse_header(cells)),
        expected_header="a DeepLabCut header, or pose columns such as x0, y0 or nose_x, nose_y",
        max_bytes=limits.MAX_POSE_FILE_BYTES,
    )
    if _is_deeplabcut(table.header):
        return _parse_deeplabcut(path, table, options)
    columns = _parse_header(table.header)
    parse = _parse_joint_rows if list(columns) == [""] else _parse_person_rows
    layout, fields, numbers, rows = parse(path, table, columns, options)
    indices = numbers - (numbers.min() == 1)
    joints = group_detections_by_frame(path, indices, rows, int(indices.max()) + 1)
    poses = build_landmark_sequence(layout, *_split_scores(joints, fields))
    # Scripts differ in whether they write a row for an empty frame. A gap shows that this did not.
    return replace(poses, omits_empty_frames=len(np.unique(indices)) < len(joints))


def _is_deeplabcut(header: list[str]) -> bool:
    return next(filter(None, header), "").lower() == "scorer"


def _parse_header(header: list[str]) -> _Columns:
    columns: _Columns = {}
    for index, name in enumerate(header):
        if match := next(filter(None, (p.fullmatch(name) for p in _COLUMN_PATTERNS)), None):
            field = match["field"].lower()
            field = field if field in ("x", "y", "z") else "score"
            columns.setdefault(match["joint"].lower(), {}).setdefault(field, index)
    return {joint: fields for joint, fields in columns.items() if fields.keys() >= {"x", "y"}}


def _find_column(table: Table, pattern: str) -> int | None:
    matches = (re.fullmatch(pattern, name, re.IGNORECASE) for name in table.header)
    return next((index for index, match in enumerate(matches) if match), None)


def _select_columns(columns: _Columns, joints: list[str]) -> tuple[list[str], list[int]]:
    """Return the fields that all `joints` have, and their column indices, joint by joint."""
    fields = [f for f in ("x", "y", "z", "score") if all(f in columns[j] for j in joints)]
    return fields, [columns[joint][field] for joint in joints for field in fields]


def _split_scores(joints: np.ndarray, fields: list[str]) -> tuple[np.ndarray, np.ndarray | None]:
    return (joints[..., :-1], joints[..., -1]) if "score" in fields else (joints, None)


def _parse_cells(path: Path, line_number: int, cells: list[str], indices: list[int]) -> list[float]:
    send_heartbeat()
    try:
        texts = (cells[index] for index in indices)
        return [np.nan if text.lower() in _MISSING_VALUES else parse_number(text) for text in texts]
    except ValueError as error:
        raise JoloError(
            f"{path}, line {line_number}: expected numbers without digit grouping ({error})"
        ) from error


def _parse_frame_number(path: Path, line_number: int, text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,12})([.,]0*)?", text)):
        raise JoloError(f"{path}, line {line_number}: expected a frame number, got {text!r}")
    return int(match[1])


def _read_values(
    path: Path, table: Table, frame_column: int | None, indices: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's frame number, and (rows, len(indices)) values."""
    numbers, line_numbers, values = array("q"), array("q"), array("f")
    for line_number, cells in table.rows:
        text = str(len(numbers)) if frame_column is None else cells[frame_column]
        numbers.append(_parse_frame_number(path, line_number, text))
        line_numbers.append(line_number)
        values.extend(_parse_cells(path, line_number, cells, indices))
    if not numbers:
        raise NoPersonError(f"{path}: no person detected in any frame")
    if frame_column is None:
        lines = read_lines(path, limits.MAX_POSE_FILE_BYTES)
        for number in sorted({*range(line_numbers[0] - 1, line_numbers[-1])} - {*line_numbers}):
            if set(lines[number - 1].strip()) == {table.delimiter}:
                raise JoloError(
                    f"{path}, line {number}: a row of empty cells may be a frame without a person, "
                    "or a spacer. Add a `frame` column"
                )
    return np.array(numbers), np.array(values, np.float32).reshape(len(numbers), -1)


def _parse_person_rows(
    path: Path, table: Table, columns: _Columns, options: PoseReadOptions
) -> tuple[Layout, list[str], np.ndarray, np.ndarray]:
    """Return the layout, the fields, each detection's frame and (detections, joints, fields)."""
    layout, joints = match_joint_names(path, list(columns), options)
    fields, indices = _select_columns(columns, joints)
    numbers, values = _read_values(path, table, _find_column(table, _FRAME_COLUMN), indices)
    return layout, fields, numbers, values.reshape(len(values), len(joints), len(fields))


def _parse_joint_rows(
    path: Path, table: Table, columns: _Columns, options: PoseReadOptions
) -> tuple[Layout, list[str], np.ndarray, np.ndarray]:
    """As `_parse_person_rows`, for the columns frame, landmark, x and y."""
    frame_column, joint_column, person_column = (
        _find_column(table, pattern) for pattern in (_FRAME_COLUMN, _JOINT_COLUMN, _PERSON_COLUMN)
    )
    if frame_column is None or joint_column is None:
        raise JoloError(
            f"{path}: has the columns {', '.join(table.header)}; expected `frame` and `landmark` "
            "beside x and y. Rename the columns, or the file if it is not a pose file"
        )
    fields, indices = _select_columns(columns, [""])
    detections: dict[tuple[int, str], dict[str, list[float]]] = {}
    for line_number, cells in table.rows:
        number = _parse_frame_number(path, line_number, cells[frame_column])
        person = "" if person_column is None else cells[person_column]
        detection = detections.setdefault((number, person), {})
        joint = re.sub(r"[.,]0+$", "", cells[joint_column].lower())  # an index saved as a float
        if joint in detection:
            raise JoloError(
                f"{path}, line {line_number}: joint {joint!r} occurs twice in frame {number}. "
                "Add a `person` column"
            )
        detection[joint] = _parse_cells(path, line_number, cells, indices)
    names = list(dict.fromkeys(name for row in detections.values() for name in row if name))
    if not names:
        raise NoPersonError(f"{path}: no person detected in any frame")
    layout, joints = match_joint_names(path, names, options)
    missing = [np.nan] * len(fields)
    rows = [
        [detection.get(joint, missing) for joint in joints] for detection in detections.values()
    ]
    return layout, fields, np.array([n for n, _ in detections]), np.array(rows, np.float32)


def _parse_deeplabcut(path: Path, table: Table, options: PoseReadOptions) -> PoseSequence:
    frame_column = next(index for index, name in enumerate(table.header) if name)
    levels = {"individuals": [""] * len(table.header)}
    for _, cells in islice(table.rows, 3):
        levels[cells[frame_column].lower()] = cells
        if "coords" in levels:
            break
    if levels.keys() != {"individuals", "bodyparts", "coords"}:
        raise JoloError(
            f"{path}: the rows below `scorer` are {list(levels)[1:]}; expected `bodyparts` and "
            "`coords`, optionally after `individuals`. Restore DeepLabCut's header"
        )
    individuals: dict[str, _Columns] = {}
    names = zip(levels["individuals"], levels["bodyparts"], levels["coords"], strict=True)
    for index, (individual, joint, field) in enumerate(names):
        if (field := field.lower().replace("likelihood", "score")) in ("x", "y", "z", "score"):
            individuals.setdefault(individual, {}).setdefault(joint, {})[field] = index
    if len(individuals) > 1:
        individuals.pop("single", None)  # the unique body parts, which belong to the scene
    animals = list(individuals.values())
    layout, joints = match_joint_names(path, list(animals[0]), options)
    selections = [_select_columns(animal, joints) for animal in animals]
    fields, indices = selections[0][0], [i for _, selected in selections for i in selected]
    if fields[:2] != ["x", "y"]:
        raise JoloError(f"{path}: expected the coords x and y for every body part, got {fields}")
    numbers, values = _read_values(path, table, frame_column, indices)
    shape = (int(numbers.max()) + 1, len(animals), len(joints), len(fields))
    require_pose_shape(path, shape)
    frames = np.full(shape, np.nan, np.float32)
    frames[numbers] = values.reshape(len(values), *shape[1:])
    positions, scores = _split_scores(frames, fields)
    if "z" in fields:
        return PoseSequence(layout, keypoints_3d=positions, scores=scores)
    return PoseSequence(layout, keypoints=positions, scores=scores)
