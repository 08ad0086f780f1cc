import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.utils.numeric_lines import NumericLines

FIELDS = st.one_of(
    st.from_regex(r"-?([0-9]{1,9}\.?[0-9]{0,12}|\.[0-9]{1,9})", fullmatch=True),
    st.sampled_from(["NaN", "-Infinity", "+1.5", "-3.8E-05", "72057594037931101", "-0"]),
)


@given(
    rows=st.lists(st.lists(FIELDS, min_size=3, max_size=5), min_size=1, max_size=5),
    separator=st.sampled_from([" ", "\t", "  "]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r", " \n \n "]),
)
def test_columns_equal_those_of_loadtxt(rows, separator, line_ending):
    texts = [separator.join(row) for row in rows]
    lines = NumericLines(line_ending.join(texts).encode(), column_count=4)
    expected = np.loadtxt(texts[::-1], np.float32, usecols=(0, 2), ndmin=2)
    np.testing.assert_array_equal(lines.read_columns(np.arange(len(rows))[::-1], (0, 2)), expected)
    assert list(lines) == texts


@pytest.mark.parametrize("line", ["1", "1 -", "1 .", "1 1.2.3", "1 1,5", "1 1-2", "1 2x"])
def test_absent_or_malformed_field_is_rejected(line):
    with pytest.raises(ValueError, match="column"):
        NumericLines(f"1 2\n{line}\n3 4".encode(), 2).read_columns(np.arange(3), (0, 1))
