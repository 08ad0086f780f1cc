"""Text with whitespace-separated numbers, in lines of different lengths."""

from collections.abc import Sequence

import numpy as np

from pipeline.utils.jit import jit_exact, jit_inline

_SPACE, _MINUS, _POINT, _ZERO, _LINE_FEED, _CARRIAGE_RETURN = b" -.0\n\r"
_MAX_DIGIT_COUNT = 15  # the digits are then exact in float64, and one division rounds correctly
_POWERS_OF_TEN = 10.0 ** np.arange(_MAX_DIGIT_COUNT + 1)


class NumericLines:
    """The non-blank lines of ASCII `content`."""

    def __init__(self, content: bytes, column_count: int) -> None:
        self._content = content
        codes = np.frombuffer(content + b"\n", np.uint8)
        self._offsets, self._values = _parse_lines(codes, column_count)

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: int) -> str:
        line = self._content[self._offsets[index] : self._offsets[index + 1]]
        return line.strip().decode()

    def read_columns(self, line_indices: np.ndarray, columns: Sequence[int]) -> np.ndarray:
        """Return what `np.loadtxt` does for these lines in float32, several times as fast."""
        rows = self._values.take(line_indices, axis=0)[:, columns]
        if len(unparsed := np.unique(np.flatnonzero(np.isnan(rows)) // len(columns))):
            lines = [self[index] for index in line_indices[unparsed]]
            rows[unparsed] = np.loadtxt(lines, np.float32, comments=None, usecols=columns)
        return rows


@jit_exact
def _parse_lines(codes: np.ndarray, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the lines' offsets followed by the end, and (lines, column_count) values.

    A value is NaN unless its field is a plain decimal. `codes` must end with a line feed.
    """
    capacity = 0
    for index in range(len(codes)):
        capacity += (codes[index] == _LINE_FEED) | (codes[index] == _CARRIAGE_RETURN)
    offsets = np.empty(capacity + 1, np.int64)
    values = np.empty((capacity, column_count), np.float32)
    index = line_count = column = 0
    while index < len(codes):
        if codes[index] <= _SPACE:
            column *= codes[index] != _LINE_FEED and codes[index] != _CARRIAGE_RETURN
            index += 1
            continue
        if column == 0:
            offsets[line_count], values[line_count] = index, np.nan
            line_count += 1
        is_negative = codes[index] == _MINUS
        start = index + is_negative
        point, digits = _accumulate_digits(codes, start, 0)
        has_point = codes[point] == _POINT
        index, digits = _accumulate_digits(codes, point + has_point, digits)
        is_plain = codes[index] <= _SPACE and 0 < index - start - has_point <= _MAX_DIGIT_COUNT
        if is_plain and column < column_count:
            value = digits / _POWERS_OF_TEN[index - point - has_point]
            values[line_count - 1, column] = -value if is_negative else value
        while codes[index] > _SPACE:
            index += 1
        column += 1
    offsets[line_count] = len(codes)
    return offsets[: line_count + 1], values[:line_count]


@jit_inline
def _accumulate_digits(codes: np.ndarray, index: int, number: int) -> tuple[int, int]:
    """Append the digits from `index` on to `number`. Return their end index and the result."""
    while _ZERO <= codes[index] <= _ZERO + 9:
        index, number = index + 1, 10 * number + (codes[index] - _ZERO)
    return index, number
