import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import JoloError
from pipeline.datasets.clip_csv import normalize_text, read_clip_csv

REFERENCE_CSV = "video,label,start,end\nmy clips/é.mp4,café au lait,1.5,90\nb.mp4,wave,,\n"


def parse_csv(directory, text):
    (directory / "clips.csv").write_bytes(text.encode())
    return [(r.video, r.label, r.start, r.end) for r in read_clip_csv(directory / "clips.csv")[0]]


@pytest.mark.parametrize(
    "text",
    [
        REFERENCE_CSV,
        "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"),
        REFERENCE_CSV.replace(",", ";").replace("1.5", "1,5"),
        "sep=;\n" + REFERENCE_CSV.replace(",", ";"),
        REFERENCE_CSV.replace(",", "\t"),
        "My clips,,,\n\n" + REFERENCE_CSV.replace("\n", "\n,,,\n\n"),
        REFERENCE_CSV.replace("video,label", " Video , LABEL").replace(",wave", ",  wave\u00a0"),
        REFERENCE_CSV.replace("/", "\\").replace("90", "1:30").replace("café", "cafe\u0301"),
        REFERENCE_CSV.replace("end\n", "end,notes,\n").replace("wave,,", "wave"),
        REFERENCE_CSV.replace("video,label,start,end", "filename,class,start_time,End Time (s)"),
        REFERENCE_CSV.replace("video,label,start,end", "Path,Action,startTime,end [mm:ss]"),
        REFERENCE_CSV.replace("start,end", "start_ms,Stop (min)").replace("1.5,90", "1500,1.5"),
        REFERENCE_CSV.replace("end", "duration").replace("90", "88.5"),
        REFERENCE_CSV.replace("1.5,90", "1 500 ms,90s"),
        REFERENCE_CSV.replace("end", "end_ms").replace("90", '"90,000.0"'),
    ],
)
def test_spreadsheet_dialects_parse_identically(tmp_path, text):
    expected = [("my clips/é.mp4", "café au lait", 1.5, 90), ("b.mp4", "wave", None, None)]
    assert parse_csv(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("first,second\na.mp4,x", "expected a header"),
        ("video,label\na.mp4,", "line 2: expected a label"),
        ("video,label\na.mp4,sit, then stand", "3 cells, but the header has 2 columns"),
        ('video,label\na.mp4,"sit\nb.mp4,stand', "unclosed quote"),
        ("video,label,split\na.mp4,x,dev", "expected train, val or test"),
        ("video,label,start,end\na.mp4,x,5,2", "end=2 s must be greater than start=5 s"),
        ("video,label,start\na.mp4,x,soon", "invalid time 'soon'"),
        ('video,label,start\na.mp4,x,"1,234"', "thousands or a decimal"),
        ('video,label,start_ms\na.mp4,x,"123,456"', "thousands or a decimal"),
        ("video,label,start_frame,end_frame\na.mp4,x,1,9", "'start_frame' counts frames"),
        ("video,label,start,Last Frame\na.mp4,x,1,9", "'Last Frame' counts frames"),
        ("video,class,action\na.mp4,x,y", "'class' and 'action' both mean `label`"),
        ("filename,path,label\na.mp4,b.mp4,x", "'filename' and 'path' both mean"),
        ("video,label,xsub,split_xsub\na.mp4,x,train,test", "both mean `xsub`"),
        ("video,label,split1\na.mp4,x,1", "split1 is '1'; expected train"),
        ("video,label\na\0.mp4,x", "NUL"),
    ],
)
def test_invalid_csv_error_names_the_cause(tmp_path, text, message):
    with pytest.raises(JoloError, match=message):
        parse_csv(tmp_path, text)


@given(
    labels=st.lists(
        st.text(st.characters(exclude_categories=["C"]), min_size=1).filter(normalize_text),
        max_size=5,
    ),
    delimiter=st.sampled_from(",;\t"),
)
def test_any_label_round_trips(tmp_path, labels, delimiter):
    with (tmp_path / "clips.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [("label", "video"), *((x, "a.mp4") for x in labels)]
        )
    expected = list(map(normalize_text, labels))
    assert [row.label for row in read_clip_csv(tmp_path / "clips.csv")[0]] == expected


@given(st.text(',;"\n\r a1.:', max_size=40))
def test_any_text_parses_or_raises_jolo_error(tmp_path, text):
    try:
        assert all(label for _, label, *_ in parse_csv(tmp_path, "video,label,start\n" + text))
    except JoloError as error:
        assert "clips.csv, line" in str(error)


@pytest.mark.parametrize(
    ("column", "value"),
    [("class", "3"), ("path", "/old"), ("start_frame", "30"), ("set", "2"), ("split_time", "9"),
     ("notes", "test"), ("start_time", "10:15")],
)  # fmt: skip
def test_unused_column_is_named_and_has_no_effect(tmp_path, column, value):
    (tmp_path / "clips.csv").write_text(f"{column},video,label,start\n{value},a.mp4,x,1")
    [row], [note] = read_clip_csv(tmp_path / "clips.csv")
    assert (row.video, row.label, row.start, row.named_splits) == ("a.mp4", "x", 1, {})
    assert note.endswith(f"unused columns: {column!r}")


def test_generic_file_column_is_a_pose_file_or_an_existing_video(tmp_path):
    path = tmp_path / "clips.csv"
    path.write_text("path,label,subject_id,subset\na.npz,x,anna,Testing")
    [row], notes = read_clip_csv(path)
    assert (row.video, row.poses, row.subject, notes) == ("", "a.npz", "anna", ())
    assert row.named_splits == {"default": "test"}
    path.write_text("filename,poses,label\na.mp4,a.npz,x")
    assert read_clip_csv(path)[0][0].video == ""
    (tmp_path / "a.mp4").touch()
    assert read_clip_csv(path)[0][0].video == "a.mp4"


@given(milliseconds=st.integers(0, 10**8))
def test_milliseconds_are_converted_to_seconds(tmp_path, milliseconds):
    [(_, _, start, _)] = parse_csv(tmp_path, f"video,label,start_ms\na.mp4,x,{milliseconds}")
    assert start == milliseconds / 1000


def parse_persons(directory, text):
    (directory / "clips.csv").write_text(text)
    rows, notes = read_clip_csv(directory / "clips.csv")
    return [(row.subject, row.track_id, row.box) for row in rows], " ".join(notes)


@pytest.mark.parametrize(
    ("columns", "cells", "expected", "note"),
    [
        ("track", "0", ("", 0, None), ""),
        ("Track ID,person", "#3,7", ("7", 3, None), ""),
        ("person,score,left,top,right,bottom", "2.0,1,-1,2,3,4", ("", 2, (-1, 2, 3, 4)), "score"),
        ("left,top,right,bottom", '1,2,"1,388.5",1 070', ("", None, (1, 2, 1388.5, 1070)), ""),
        ("person,score", "2,1", ("", 2, None), "score"),
        ("person,subject", "2,anna", ("anna", 2, None), ""),
        ("person,left,top,right,bottom", "anna,1,2,3,4", ("anna", None, (1, 2, 3, 4)), ""),
        ("person,left,top,right,bottom", ",,,,", ("", None, None), ""),
        ("person", "anna", ("anna", None, None), ""),
        ("person", "2", ("2", None, None), "is read as `subject`"),
        ("left,right", "yes,no", ("", None, None), "unused columns: 'left', 'right'"),
    ],
)  # fmt: skip
def test_person_columns(tmp_path, columns, cells, expected, note):
    persons, notes = parse_persons(tmp_path, f"video,label,{columns}\na.mp4,x,{cells}")
    assert persons == [expected] and note in notes and bool(notes) == bool(note)


@pytest.mark.parametrize(
    ("columns", "cells", "message"),
    [
        *(("track", text, "line 2: invalid track id") for text in ("-1", "1.5", "1.000", "anna")),
        *(
            ("left,top,right,bottom", text, "line 2: invalid box")
            for text in ("5,1,5,9", "1,9,5,1", "1,1,5,", "1,1,5,inf", "1,1,5,x")
        ),
        ("left,top,right,bottom", '1,1,"1,200",9', "thousands or a decimal"),
        ("left,top,width,height", "1,1,5,5", "Add right and bottom"),
        ("Track ID,track_id", "1,1", "both mean `track`"),
    ],
)
def test_invalid_person_error_names_the_cause(tmp_path, columns, cells, message):
    with pytest.raises(JoloError, match=message):
        parse_persons(tmp_path, f"video,label,{columns}\na.mp4,x,{cells}")


INTERVALS = st.lists(st.integers(-999, 81920), min_size=2, max_size=2, unique=True).map(sorted)


@given(
    track_id=st.none() | st.integers(0, 10**6),
    intervals=st.none() | st.tuples(INTERVALS, INTERVALS),
    names=st.permutations(["video", "label", "person", "left", "top", "right", "bottom"]),
    dialect=st.sampled_from([",.", ";,", "\t."]),
)
def test_any_track_and_box_round_trip(tmp_path, track_id, intervals, names, dialect):
    box = intervals and tuple(
        value / 10 for corner in zip(*intervals, strict=True) for value in corner
    )
    cells = {"video": "a.mp4", "label": "x", "person": "" if track_id is None else str(track_id)}
    for name, value in zip(("left", "top", "right", "bottom"), box or [""] * 4, strict=True):
        cells[name] = str(value).replace(".", dialect[1])
    lines = map(dialect[0].join, (names, map(cells.get, names)))
    assert parse_persons(tmp_path, "\n".join(lines)) == ([("", track_id, box)], "")


@given(st.lists(st.sampled_from(["", "nan", "1e999", "0", "7"]) | st.text("019.,-#e ", max_size=5),
                min_size=5, max_size=5))  # fmt: skip
def test_any_person_cells_give_a_valid_person_or_jolo_error(tmp_path, cells):
    text = "video;label;track;left;top;right;bottom\na.mp4;x;" + ";".join(cells)
    try:
        [(_, track_id, box)], _ = parse_persons(tmp_path, text)
    except JoloError as error:
        assert "clips.csv, line 2" in str(error)
    else:
        assert (track_id is not None and track_id >= 0) == bool(cells[0].strip())
        assert bool(box and box[0] < box[2] and box[1] < box[3]) == bool("".join(cells[1:]).strip())
