"""Accuracy counts every test clip, and none of them has been trained on."""

import json
import os
import shutil

import numpy as np
import pytest

from models import Recognizer
from models.data.splits import read_split
from pipeline.shards.overlap import parse_id_span
from tests.helpers import create_standing_poses, encode_video, run_jolo, save_poses


def write_clip(path, seed, frame_count=12):
    noise = np.random.default_rng(seed).normal(0, 2, (frame_count, 1, 14, 2))
    return save_poses(path, create_standing_poses(frame_count) + noise)


@pytest.fixture
def root(tmp_path):
    for seed in range(12):
        write_clip(
            tmp_path / f"clips/{'test' if seed < 4 else 'train'}/{'ab'[seed % 2]}/{seed}.npz", seed
        )
    return tmp_path / "clips"


@pytest.fixture
def train(tmp_path):
    def run_training(*options, name="run", status=0):
        paths = ["--data", tmp_path / "shards", "--out", tmp_path / name, "--stream", "joint"]
        output = run_jolo("train", *paths, "--epochs", 0, *options, status=status).output
        return output, status or json.loads((tmp_path / name / "metrics.json").read_text())

    return run_training


def test_a_test_clip_without_a_person_is_a_named_error(root, extract, train, tmp_path):
    save_poses(root / "test/a/0.npz", np.full((12, 1, 14, 2), np.nan))
    extract(root, status=1)
    output, metrics = train()
    rows = [line.split(",") for line in (tmp_path / "run/scores.csv").read_text().splitlines()[1:]]
    assert len(rows) == metrics["test_clips"] == 4 and rows[0][:3] == ["test/a/0", "a", ""]
    assert metrics["fused"]["top1"] == sum(row[1] == row[2] for row in rows) / 4 > 0
    assert metrics["test_clips_without_prediction"] == {
        "test/a/0": "no person detected in any frame"
    }
    for text in (output, (tmp_path / "run/report.html").read_text()):
        assert "test/a/0" in text and "no person detected" in text


def test_a_copy_of_a_test_clip_is_not_trained_on(root, extract):
    with np.load(root / "test/a/0.npz") as file:  # the same poses in other bytes
        np.savez_compressed(root / "train/b/copy.npz", **file)
    split = read_split(extract(root)[1], None, 0)
    assert split.leaked_ids == ["train/b/copy"]
    assert (len(split.train_ids), len(split.test_ids)) == (8, 4)


@pytest.mark.parametrize(("video_count", "leaked_count"), [(2, 1), (4, 0)])
def test_equal_poses_are_a_leak_unless_many_videos_share_them(
    tmp_path, extract, video_count, leaked_count
):
    for index in range(video_count + 1):
        stem = tmp_path / f"clips/{'train' if index else 'test'}/a/{index}"
        write_clip(stem.with_suffix(".npz"), seed=index // video_count)
        encode_video(stem.with_suffix(".mp4"), [np.full((128, 160, 3), 20 * index, np.uint8)] * 12)
    shards = extract(tmp_path / "clips", "--pose-size", "160x128")[1]
    assert len(read_split(shards, None, 0).leaked_ids) == leaked_count


def test_overlapping_ranges_are_not_trained_on_but_adjacent_ones_are(tmp_path, extract, train):
    root = write_clip(tmp_path / "clips/long.npz", 0, frame_count=120).parent
    header = "poses,label,split,start,end\nlong.npz,a,test,1,2\nlong.npz,a,train,1.9,2.5\n"
    (root / "clips.csv").write_text(header)
    extract(root)
    assert "long@1.9-2.5, overlap test" in train(status=1)[0]
    (root / "clips.csv").write_text(header + "long.npz,a,train,0,1\nlong.npz,b,train,2,\n")
    assert read_split(extract(root)[1], None, 0).train_ids == ["long@0-1", "long@2-"]


def test_clips_that_any_earlier_run_trained_on_are_not_scored(root, extract, train, tmp_path):
    extract(root)
    train(name="first")
    held_path = shutil.move(root / "train/a/4.npz", tmp_path / "held.npz")
    extract(root, "--prune")
    train("--init", tmp_path / "first", name="second")
    shutil.move(held_path, root / "test/a/renamed.npz")
    extract(root)
    metrics = train("--init", tmp_path / "second", name="third")[1]
    assert (metrics["test_clips"], metrics["test_clips_trained_on"]) == (4, 1)


@pytest.mark.parametrize("name", ["a/4", "c/new"], ids=["changed clip", "new class"])
def test_changed_clips_start_a_new_run_and_keep_the_earlier_one(
    root, extract, train, tmp_path, name
):
    extract(root)
    train()
    earlier_weights = (tmp_path / "run/streams/joint/weights.safetensors").read_bytes()
    write_clip(root / f"train/{name}.npz", 100)
    assert "extracted: 1 skeleton" in extract(root)[0]
    output = train()[0]
    assert "history/1" in output and "already trained" not in output
    assert (
        tmp_path / "run/history/1/streams/joint/weights.safetensors"
    ).read_bytes() == earlier_weights
    assert Recognizer(tmp_path / "run/history/1").classes == ("a", "b")
    assert name[0] in Recognizer(tmp_path / "run").classes and "already trained" in train()[0]


def test_file_and_class_names_need_not_be_utf8(root, extract, train, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    (root / "test/a/0.npz").rename(root / f"test/a/{name}.npz")
    for subset in ("train", "test"):
        (root / subset / "b").rename(root / subset / name)
    extract(root)
    assert train()[1]["fused"]["clips"] == 4
    assert "caf" in run_jolo("predict", tmp_path / "run", root / f"test/a/{name}.npz").output


@pytest.mark.parametrize(
    ("clip_id", "expected"),
    [("a@1.5-2", ("id:a", 1.5, 2)), ("a@1e-05-", ("id:a", 1e-5, 0)), ("a@b_1", ("id:a@b_1", 0, 0))],
)
def test_an_id_gives_its_recording_and_range(clip_id, expected):
    assert parse_id_span(clip_id) == expected
