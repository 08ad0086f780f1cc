import json
import pickle
from collections import Counter

import numpy as np
import pytest

from pipeline import JoloError, Shards
from pipeline.datasets import load_dataset
from pipeline.datasets.options import DatasetOptions
from tests.helpers import (
    compute_texture,
    convert_to_rgb,
    create_grid,
    create_kinect_body,
    create_standing_poses,
    encode_video,
    format_ntu_skeleton,
    read_failures,
    run_jolo,
    save_poses,
)
from tests.pipeline.poses.test_formats import (
    create_detections,
    write_coco_results,
    write_kinetics,
    write_openpose,
)

IMAGES = [
    convert_to_rgb(compute_texture(create_grid(320, 180) * (1 + frame / 200))) for frame in range(8)
]


def load_splits(root, rows):
    (root / "clips.csv").write_text("video,label,subject,start,end\n" + "\n".join(rows))
    return {clip.id: clip.splits for clip in load_dataset("custom", DatasetOptions(root)).clips}


def test_default_split_is_stratified_and_independent_of_row_order(tmp_path):
    rows = [
        f"{label}{i}.mp4,{label}"
        for label, count in (("a", 50), ("b", 10), ("c", 2))
        for i in range(count)
    ]
    splits = load_splits(tmp_path, rows)
    test_counts = Counter(i[0] for i, split in splits.items() if split == "default=test")
    assert test_counts == {"a": 10, "b": 2, "c": 1}
    assert load_splits(tmp_path, rows[::-1]) == splits
    extended = load_splits(tmp_path, [*rows, "a50.mp4,a"])
    assert sum(extended[i] != split for i, split in splits.items()) <= 1


@pytest.mark.parametrize(
    ("subsets", "expected"),
    [("train val", "train test"), ("train val test", "train val test"), ("train", "train")],
)
def test_val_is_the_test_subset_only_if_there_is_none(tmp_path, subsets, expected):
    rows = [f"{index}.mp4,a,{subset}" for index, subset in enumerate(subsets.split())]
    (tmp_path / "clips.csv").write_text("\n".join(["video,label,split", *rows]))
    clips = load_dataset("custom", DatasetOptions(tmp_path)).clips
    assert [clip.splits for clip in clips] == [f"default={subset}" for subset in expected.split()]


def test_clips_with_a_common_subject_or_video_are_in_one_subset(tmp_path):
    rows = [
        f"s{s}-{v}.mp4,{'ab'[t]},s{s},{t},{t + 1}"
        for s in range(8)
        for v in range(2)
        for t in range(2)
    ]
    rows += ["both.mp4,a,s0,0,1", "both.mp4,a,s1,1,2"]
    splits = load_splits(tmp_path, rows)
    assert len(set(splits.values())) == 2
    assert len({(i[:2], split) for i, split in splits.items()}) == 9
    assert splits["s0-0@0-1"] == splits["s1-0@0-1"] == splits["both@0-1"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["a.mp4,Wave", "b.mp4,wave"], "'wave' differs from 'Wave' only in case"),
        (["a.mp4,x", "a.avi,x"], "duplicate clip id 'a'"),
    ],
)
def test_inconsistent_case_and_duplicate_ids_are_rejected(tmp_path, rows, message):
    with pytest.raises(JoloError, match=message):
        load_splits(tmp_path, rows)


def test_class_directories_accept_mixed_pose_formats(tmp_path):
    root, output_directory = tmp_path / "clips", tmp_path / "out"
    for name in ("a", "b", "c"):
        encode_video(root / f"wave/{name}.MP4", IMAGES)
    write_coco_results(root / "wave/a.json", create_detections(17, 1).repeat(6, axis=0))
    write_openpose(root / "wave/b_json", create_detections(25, 1).repeat(8, axis=0))
    write_kinetics(root / "wave/c.json", create_detections(18, 1).repeat(8, axis=0))
    save_poses(root / "sit/poses_only.v2.npz", create_standing_poses(8, 50).astype(np.float64))
    (root / "wave/._a.mp4").write_bytes(b"AppleDouble metadata")
    run_jolo("extract", "--root", root, "--out", output_directory, "--layout", "jolo14")
    shards = Shards(output_directory)
    assert shards.classes == ("sit", "wave")
    assert shards.ids == ["sit/poses_only.v2", "wave/a", "wave/b", "wave/c"]
    assert [shards.read(i, "jfp").shape[0] for i in shards.ids_with("jfp")] == [3, 3, 3]
    with pytest.raises(KeyError):
        shards.read("sit/poses_only.v2", "jfp")


def test_start_and_end_select_clips_from_one_video(tmp_path):
    encode_video(tmp_path / "long.mp4", IMAGES * 8)
    keypoints = create_standing_poses(64) + np.arange(64)[:, None, None, None]
    save_poses(tmp_path / "long.npz", keypoints)
    (tmp_path / "clips.csv").write_text(
        "video,label,start,end\nlong.mp4,a,1,1.5\nlong.mp4,b,0,2\nlong.mp4,a,50,60\n"
    )
    run_jolo("extract", "--root", tmp_path, "--out", tmp_path / "out", status=1)
    shards = Shards(tmp_path / "out")
    assert np.array_equal(shards.read("long@1-1.5")[..., :2], keypoints[30:45])
    assert [len(shards.read(i, "jfp")) for i in shards.ids] == [29, 7]
    assert "2.10 s" in read_failures(tmp_path / "out")["long@50-60"]  # the last frame's timestamp


def test_annotation_pickle_loads_as_a_dataset(tmp_path):
    joints = np.array([[create_kinect_body(t) for t in range(5)]], np.float16)
    clips = [
        {"frame_dir": name, "label": label, "keypoint": joints}
        for name, label in (("x", 10), ("y", 2))
    ]
    content = {"split": {"xsub_train": ["x"], "xsub_val": ["y"]}, "annotations": clips}
    (tmp_path / "all.pkl").write_bytes(pickle.dumps(content))
    run_jolo("extract", "--root", tmp_path / "all.pkl", "--out", tmp_path / "out")
    shards = Shards(tmp_path / "out")
    assert shards.classes == ("2", "10") and shards.entry("y").splits == "xsub=test"
    assert np.array_equal(shards.read("x")[:, 0], joints[0])


def test_ntu_loads_from_extracted_archives(tmp_path):
    root, output_directory = tmp_path / "ntu", tmp_path / "out"
    names = [f"S001C001P001R001A00{action}" for action in (1, 2, 3, 4)] + ["S018C002P042R001A061"]
    (root / "nturgb+d_skeletons").mkdir(parents=True)
    for name in names:
        frames = [[(1, create_kinect_body(t))] * (name != names[2]) for t in range(8)]
        (root / f"nturgb+d_skeletons/{name}.skeleton").write_text(format_ntu_skeleton(frames))
    (root / "NTU_RGBD_samples_with_missing_skeletons.txt").write_text(
        f"Ignore these:\n\n{names[3]}\n"
    )
    encode_video(root / f"nturgbd_rgb_s001/nturgb+d_rgb/{names[0]}_rgb.avi", IMAGES)

    result = run_jolo("extract", "--dataset", "ntu120", "--root", root, "--out", output_directory)
    shards = Shards(output_directory)
    assert shards.ids == [names[0], names[1], names[4]] and shards.ids_with("jfp") == names[:1]
    assert shards.read(names[0], "jfp").shape == (3, 1, 14, 8, 8, 2)
    metadata = shards.entry(names[4])
    assert (metadata.label, metadata.splits) == ("put on headphone", "xsub=test xset=train")
    assert list(read_failures(output_directory)) == names[2:4]
    assert "no video: 3 jfp" in result.output
    assert len(load_dataset("ntu60", DatasetOptions(root)).clips) == 4


@pytest.mark.parametrize(
    ("dataset_name", "file_name", "expected"),
    [
        ("ntu60", "S001C001P001R001A001.skeleton", "xsub=train xview=test"),
        ("ntu60", "S001C002P003R001A001.skeleton", "xsub=test xview=train"),
        ("ntu60", "S001C003P002R001A001.skeleton", "xsub=train xview=train"),
        ("utd-mhad", "a1_s1_t1_skeleton.mat", "xsub=train"),
        ("utd-mhad", "a1_s2_t1_skeleton.mat", "xsub=test"),
        ("nw-ucla", "a01_s01_e00_v02.json", "xview=train"),
        ("nw-ucla", "a01_s01_e00_v03.json", "xview=test"),
    ],
)
def test_splits_follow_the_published_protocol(tmp_path, dataset_name, file_name, expected):
    (tmp_path / file_name).touch()
    (clip,) = load_dataset(dataset_name, DatasetOptions(tmp_path)).clips
    assert clip.splits == expected


def test_kinetics_keeps_skeletons_with_missing_or_corrupt_videos(tmp_path):
    root, output_directory = tmp_path / "kinetics", tmp_path / "out"
    ids = ["-valid_0_10", "corrupt0000", "missing0000", "empty000000"]
    root.mkdir()
    for name in ids:
        write_kinetics(
            root / f"kinetics_val/{name}.json",
            create_detections(18, 1).repeat(10, axis=0) * (name != ids[3]),
        )
    labels = {name: {"label": "yoga", "has_skeleton": False} for name in ids}
    (root / "kinetics_val_label.json").write_text(json.dumps(labels))
    encode_video(root / f"val/yoga/{ids[0]}_000010_000020.mp4", IMAGES, fps=25)
    (root / f"val/{ids[1]}_000000_000010.mp4").write_bytes(b"no moov atom")

    run_jolo("extract", "--dataset", "kinetics400", "--root", root, "--out", output_directory)
    shards = Shards(output_directory)
    assert shards.ids == ids[:3] and shards.ids_with("jfp") == ids[:1]
    assert sorted(read_failures(output_directory)) == [ids[1], ids[3]]


def test_empty_or_missing_root_is_reported(tmp_path):
    result = run_jolo("extract", "--dataset", "ntu60", "--root", tmp_path, status=1)
    assert "no clips of ntu60" in result.output
    result = run_jolo("extract", "--root", tmp_path / "missing", status=1)
    assert "missing: no such file or directory" in result.output
