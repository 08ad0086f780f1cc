import csv
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import JoloError
from pipeline.utils.tables import parse_number, read_table


def is_header(cells):
    return cells[0] == "frame"


def test_rows_have_line_numbers_and_the_width_of_the_header(tmp_path):
    text = "\ufeffsep=;\r\nTitle\r\nframe; X\r\n;\r\n0;1,5;\r\nFRAME;x\r\n1\r\n"
    (tmp_path / "table.csv").write_bytes(text.encode())
    table = read_table(tmp_path / "table.csv", is_header)
    assert (table.header, table.delimiter) == (["frame", "X"], ";")
    assert list(table.rows) == [(5, ["0", "1,5"]), (7, ["1", ""])]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"frame,\xe9", "not UTF-8"), (b"x,y", "starts with 'x,y'"), (b"0" * 11, "limit is 10")],
)
def test_invalid_table_error_names_the_cause(tmp_path, content, message):
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(JoloError, match=message):
        read_table(tmp_path / "table.csv", is_header, max_bytes=10)


@given(
    rows=st.lists(st.tuples(st.just("0"), st.text('a,;|"\n\t ').map(str.strip)).map(list)),
    delimiter=st.sampled_from(",;\t|"),
)
def test_cells_round_trip(tmp_path, rows, delimiter):
    with (tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["frame", "text"], *rows])
    assert [cells for _, cells in read_table(tmp_path / "table.csv", is_header).rows] == rows


@given(st.floats(allow_nan=False))
def test_decimal_comma_equals_decimal_point(value):
    assert parse_number(repr(value).replace(".", ",")) == parse_number(repr(value)) == value


def test_empty_number_is_nan():
    assert math.isnan(parse_number(""))
