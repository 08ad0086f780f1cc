import hashlib
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import JoloError
from pipeline.datasets import load_dataset
from pipeline.datasets.duplicates import hash_duplicate_candidates
from pipeline.datasets.options import DatasetOptions
from tests.helpers import create_standing_poses, save_poses

JHMDB_NAMES = ["Run_@_7_run_f_cm_np1_ri_med_0", "#1_(park)_run_u_nm_np2_fr_goo_12"]


def write_files(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def load_splits(root, name="custom"):
    return {clip.id: clip.splits for clip in load_dataset(name, DatasetOptions(root)).clips}


def write_annotations(root, split_lists):
    keypoints = np.full((1, 2, 17, 2), 50, np.float32)
    clips = [{"frame_dir": name, "label": 0, "keypoint": keypoints} for name in "abc"]
    splits = {key: list(names) for key, names in split_lists.items()}
    (root / "all.pkl").write_bytes(pickle.dumps({"split": splits, "annotations": clips}))
    return root / "all.pkl"


@pytest.mark.parametrize(
    ("columns", "first", "second"),
    [
        ("Split 1,split_2", "split1", "split2"),
        ("xview,split_xsub", "xview", "xsub"),
        ("subset,cross subject", "default", "cross_subject"),
    ],
)
def test_csv_keeps_every_split(tmp_path, columns, first, second):
    rows = "a.mp4,x,train,val\nb.mp4,x,test,\nc.mp4,x,,train"
    write_files(tmp_path, {"clips.csv": f"video,label,{columns}\n{rows}"})
    assert load_splits(tmp_path) == {
        "a": f"{first}=train {second}=test",
        "b": f"{first}=test",
        "c": f"{second}=train",
    }


@pytest.mark.parametrize(
    ("split_lists", "expected"),
    [
        ({"train": "a", "val": "b", "test": "c"}, "default=train,default=val,default=test"),
        ({"train": "a", "val": "b", "test": "b"}, "default=train,default=test"),
        (
            {"train1": "a", "train2": "bc", "test1": "b", "test2": "a"},
            "split1=train split2=test,split1=test split2=train,split2=train",
        ),
        (
            {"xsub_train": "a", "xsub_val": "b", "xset_train": "b", "xset_val": "a"},
            "xsub=train xset=test,xsub=test xset=train",
        ),
    ],
)
def test_pickle_keeps_every_split(tmp_path, split_lists, expected):
    assert ",".join(load_splits(write_annotations(tmp_path, split_lists)).values()) == expected


def test_pickle_notes_name_what_is_unused(tmp_path):
    path = write_annotations(tmp_path, {"train": "a", "test": "bz", "extra": "c"})
    notes = "\n".join(load_dataset("custom", DatasetOptions(path)).notes)
    assert "'extra'" in notes and "1 clips are in no split" in notes and "such as z" in notes


def test_clip_in_train_and_test_is_rejected(tmp_path):
    with pytest.raises(JoloError, match="xsub lists 1 clips in both train and test, such as 'b'"):
        load_splits(write_annotations(tmp_path, {"xsub_train": "ab", "xsub_val": "bc"}))
    write_files(tmp_path, {"clips.csv": "video,label,xsub\na.mp4,x,train\n./a.mp4,x,test"})
    with pytest.raises(JoloError, match="line 3: split xsub lists 'a' in both train and test"):
        load_splits(tmp_path)


@pytest.mark.parametrize("suffixes", [[".mp4"], ["/1.png", "/2.png"]])
def test_generated_split_keeps_copies_in_one_subset(tmp_path, suffixes):
    names = [(f"{prefix}{index}", index) for prefix in ("clip", "copy") for index in range(10)]
    write_files(tmp_path, {f"x/{name}{s}": str(index) for name, index in names for s in suffixes})
    splits = load_splits(tmp_path)
    assert all(splits[f"x/clip{index}"] == splits[f"x/copy{index}"] for index in range(10))
    assert list(splits.values()).count("default=test") == 4


def test_file_of_unique_size_is_not_read(tmp_path, monkeypatch):
    write_files(tmp_path, {"a": "1", "b": "12"})
    monkeypatch.delattr(hashlib, "file_digest")
    assert hash_duplicate_candidates(str(tmp_path / name) for name in "abc") == {}


@pytest.mark.parametrize(
    "split_files",
    [
        {
            "splits/run_test_split1.txt": "\ufeff{0}.avi 1 \r\n\r\n{1}.avi\t2\r\n",
            "splits/run_test_split2.txt": "{0}.avi 2\n{1}.avi 1",
            "sub_splits/run_test_split1.txt": "{0}.avi 2",
        },
        {"splits.csv": "video,label,split2,split1\nrun/{0}.avi,run,test,train\n"
                       "run/{1}.avi,run,train,test"},
    ],
)  # fmt: skip
def test_jhmdb_has_splits_source_videos_and_optional_poses(tmp_path, split_files):
    first, second = JHMDB_NAMES
    write_files(tmp_path, {name: text.format(first, second) for name, text in split_files.items()})
    write_files(tmp_path, {f"a/b/run/{name}.avi": "" for name in (first, second, "unlisted")})
    save_poses(tmp_path / f"a/b/run/{first}.npz", create_standing_poses(4))
    dataset = load_dataset("jhmdb", DatasetOptions(tmp_path))
    assert [(c.id, c.subject, c.splits, c.sources.estimate_poses) for c in dataset.clips] == [
        (f"run/{second}", "#1_(park)", "split1=test split2=train", True),
        (f"run/{first}", "Run_@_7", "split1=train split2=test", False),
    ]
    assert dataset.clips[0].sources.video == f"{tmp_path}/a/b/run/{second}.avi"
    assert dataset.settings.dataset == "jhmdb" and "run/unlisted.avi" in dataset.notes[0]
    save_poses(tmp_path / f"poses/run/{second}.npz", create_standing_poses(4))
    clips = load_dataset("jhmdb", DatasetOptions(tmp_path, tmp_path / "poses")).clips
    assert clips[0].sources.poses == f"{tmp_path}/poses/run/{second}.npz"


def test_jhmdb_keeps_a_test_clip_whose_video_is_missing(tmp_path):
    write_files(tmp_path, {"run/a.avi": "", "run_test_split1.txt": "a.avi 1\nb.avi 2\nc.avi 0"})
    assert load_splits(tmp_path, "jhmdb") == {"run/a": "split1=train", "run/b": "split1=test"}


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("jhmdb", {}, "1 videos and 0 split files"),
        ("jhmdb", {"run_test_split1.txt": "a.avi 3"}, "line 1: 'a.avi 3'; expected"),
        ("jhmdb", {"run_test_split1.txt": "a.avi 1\na.avi 2"}, "in both train and test"),
        ("jhmdb", {"run_test_split1.txt": "a.avi 1", "run_test_split2.txt": ""}, "not in run_test"),
        ("jhmdb", {"copy/run/a.avi": ""}, "expected one copy"),
        ("jhmdb", {"splits.csv": "video,label,split1\nrun/a.avi,sit,test"}, "expected 'run'"),
        ("custom", {"clips.csv": "video,label\na.mp4,run\nb.mp4,run."}, "final period"),
        ("ntu60", {"missing_skeletons.txt": ""}, "lists no sample"),
        ("kinetics400", {"label_name.txt": "a\nb\na"}, "2 distinct names in 3 lines"),
    ],
)
def test_invalid_list_error_names_the_cause(tmp_path, name, files, message):
    write_files(tmp_path, {"run/a.avi": "", **files})
    with pytest.raises(JoloError, match=message):
        load_splits(tmp_path, name)


@given(st.lists(st.sampled_from(["a.avi", "b", " ", "\t", "\n", "0", "1", "2", "#"])).map("".join))
def test_any_jhmdb_split_file_parses_or_raises_jolo_error(tmp_path, text):
    write_files(tmp_path, {"run/a.avi": "", "run_test_split1.txt": text})
    try:
        assert set(load_splits(tmp_path, "jhmdb").values()) <= {"split1=train", "split1=test"}
    except JoloError as error:
        assert str(tmp_path) in str(error)
