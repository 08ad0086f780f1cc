"""Text tables, in the CSV dialects that spreadsheet applications export."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pipeline.errors import JoloError
from pipeline.utils.limits import require_within_limit

_MAX_TABLE_BYTES = 256 << 20
_HEADER_SEARCH_LINE_COUNT = 20


class MissingHeaderError(JoloError):
    """No row at the start of a table satisfies `is_header`."""


@dataclass(frozen=True)
class Table:
    header: list[str]
    # (1-based line number, one stripped cell per column). Rows are parsed on demand, once,
    # because the cells of a large table need several times the file's size in memory.
    rows: Iterator[tuple[int, list[str]]]
    delimiter: str


def read_lines(path: Path, max_bytes: int = _MAX_TABLE_BYTES) -> list[str]:
    """Return the lines of a UTF-8 file, with their terminators and without a BOM."""
    require_within_limit(path, "bytes", path.stat().st_size, max_bytes)
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.readlines()
    except UnicodeDecodeError as error:
        raise JoloError(
            f'{path}: not UTF-8 text ({error}). Save it as UTF-8 ("CSV UTF-8" in a spreadsheet)'
        ) from error


def read_table(
    path: Path,
    is_header: Callable[[list[str]], bool],
    *,
    expected_header: str = "a header row",
    max_bytes: int = _MAX_TABLE_BYTES,
) -> Table:
    """Read the table below the first row whose stripped cells satisfy `is_header`.

    Title rows, blank rows and repetitions of the header are skipped. If there is no header, raise
    MissingHeaderError with `expected_header` in its message.
    """
    lines = read_lines(path, max_bytes)
    delimiters = ",;\t|"
    for index, line in enumerate(lines[:_HEADER_SEARCH_LINE_COUNT]):
        if declaration := re.match(r'"?sep=(.)', line, re.IGNORECASE):
            delimiters = declaration[1].strip('"') + delimiters
            continue
        for delimiter in sorted(delimiters, key=line.count, reverse=True):
            records = _parse_records(path, lines, index, delimiter)
            try:
                _, header = next(records)
            except JoloError:  # with another delimiter, one cell can exceed csv.field_size_limit()
                continue
            if any(header) and is_header(header):
                return Table(header, _filter_rows(path, records, header, delimiter), delimiter)
    first_line = next(filter(None, map(str.strip, lines)), "")[:100]
    raise MissingHeaderError(
        f"{path}: expected {expected_header} in the first {_HEADER_SEARCH_LINE_COUNT} lines, "
        f"but the file starts with {first_line!r}. Add or rename the columns"
    )


def _parse_records(
    path: Path, lines: list[str], start_index: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        islice(lines, start_index, None), delimiter=delimiter, skipinitialspace=delimiter != " "
    )
    try:
        for cells in reader:
            yield start_index + reader.line_num, list(map(str.strip, cells))
    except csv.Error as error:
        location = f"{path}, line {start_index + reader.line_num}"
        raise JoloError(f"{location}: {error}. Check for an unclosed quote") from error


def _filter_rows(
    path: Path, records: Iterator[tuple[int, list[str]]], header: list[str], delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    column_count, lowercase_header = len(header), list(map(str.lower, header))
    for line_number, cells in records:
        if any(cells[column_count:]):
            raise JoloError(
                f"{path}, line {line_number}: {len(cells)} cells, but the header has "
                f"{column_count} columns. Quote text that contains {delimiter!r}"
            )
        cells = cells[:column_count] + [""] * (column_count - len(cells))
        if any(cells) and any(map(str.__ne__, map(str.lower, cells), lowercase_header)):
            yield line_number, cells


def parse_number(text: str) -> float:
    """Parse a number with a decimal point or comma. Return NaN if empty; may raise ValueError."""
    return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-") or "nan")
