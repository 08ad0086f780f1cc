"""Clips that select one person of a video by a track id or a box."""

import numpy as np
import pytest

from models.data.splits import read_split
from pipeline.datasets import load_dataset
from pipeline.datasets.options import DatasetOptions
from pipeline.datasets.types import Clip, ClipSources
from pipeline.extraction.fingerprints import compute_fingerprint
from pipeline.utils.digests import hash_values
from tests.helpers import (
    compute_texture,
    convert_to_rgb,
    create_grid,
    create_standing_poses,
    encode_video,
    read_failures,
    run_jolo,
    save_poses,
)

FRAME_COUNT = 12
POSES = np.concatenate([create_standing_poses(FRAME_COUNT, x, 32, 0.5) for x in (32, 96, 160)], 1)
HEADER = "video,label,track,left,top,right,bottom"


@pytest.fixture
def root(tmp_path):
    """Three persons, each on a background with its own color and horizontal speed."""
    images = np.zeros((FRAME_COUNT, 64, 192, 3), np.uint8)
    for index, person in np.ndindex(FRAME_COUNT, 3):
        texture = compute_texture(create_grid(64, 64) - 0.5 * (person - 1) * index)
        images[index, :, 64 * person : 64 * person + 64, person] = convert_to_rgb(texture)[..., 0]
    encode_video(tmp_path / "clips/a.mp4", images)
    save_poses(tmp_path / "clips/a.npz", POSES)
    return tmp_path / "clips"


def write_rows(root, *rows, header=HEADER):
    (root / "clips.csv").write_text("\n".join([header, *rows]))
    return root


def test_every_modality_follows_the_track_or_box(root, extract):
    write_rows(root, "a.mp4,x,0", "a.mp4,y,,75,0,135,64", "a.mp4,z,2,146,7,174,57", "a.mp4,w")
    _, shards = extract(root)
    ids = ["a@0-#0", "a@0-#75_0_135_64", "a@0-#2"]
    assert set(shards.ids) == {"a", *ids} and shards.read("a").shape[1] == 2
    for person, clip_id in enumerate(ids):
        assert np.array_equal(shards.read(clip_id)[..., :2], POSES[:, [person]])
        assert shards.read(clip_id, "frames")[8:].mean(axis=(0, 1, 2)).argmax() == person
    speeds = [np.median(shards.read(clip_id, "jfp")[..., 0]) for clip_id in ids]
    assert speeds[0] < -0.3 < speeds[1] < 0.3 < speeds[2]


@pytest.mark.parametrize("box", ["18,7,174,57", "140,5,178,60"], ids=["path", "last frame"])
def test_a_box_selects_a_moving_person(root, extract, box):
    poses = POSES[:, [1, 0]]
    poses[:, 1, :, 0] += np.linspace(0, 128, FRAME_COUNT)[:, None]
    save_poses(root / "a.npz", poses)
    _, shards = extract(write_rows(root, f"a.mp4,x,,{box}"), "--modality", "frames")
    assert np.array_equal(shards.read(shards.ids[0])[..., :2], poses[:, [1]])


def test_a_box_is_matched_within_its_time_range(root, extract):
    poses = POSES[:, :2].copy()
    poses[..., 0] += 4 * np.arange(FRAME_COUNT)[:, None, None]
    poses[:, 1, :, 0] -= 28
    save_poses(root / "a.npz", poses)
    rows = ["a.mp4,x,,54,7,86,57,0,0.1", "a.mp4,x,,54,7,86,57,0.3,0.4"]
    _, shards = extract(write_rows(root, *rows, header=f"{HEADER},start,end"))
    early, late = (shards.read(clip_id)[..., :2] for clip_id in shards.ids)
    assert np.array_equal(early, poses[:3, [1]]) and np.array_equal(late, poses[9:, [0]])


def test_an_unmatched_person_fails_only_its_clip(root, extract, tmp_path):
    write_rows(root, "a.mp4,x,0", "a.mp4,x,3", "a.mp4,x,,.1,.1,.9,.9", "a.mp4,x,1,0,0,50,64")
    _, shards = extract(root, status=1)
    assert shards.ids == shards.ids_with("frames") == ["a@0-#0"]
    reasons, output = (
        read_failures(tmp_path / "shards"),
        run_jolo("check", "--root", root, status=1).output,
    )
    for clip_id, message in (
        ("a@0-#3", "track 3 has no pose in the clip's range. Tracks in the clip's range: 0, 1, 2"),
        ("a@0-#0.1_0.1_0.9_0.9", "no track has an IoU"),
        ("a@0-#1", "track 1 is outside the box"),
    ):
        assert message in reasons[clip_id] and message in output


def test_a_changed_box_is_validated_again_although_the_id_is_unchanged(root, extract):
    extract(write_rows(root, "a.mp4,x,0,0,0,50,64"))
    assert "already done: 1" in extract(root)[0]
    assert "is outside" in extract(write_rows(root, "a.mp4,x,0,70,0,120,64"), status=1)[0]


def test_the_fingerprint_of_a_clip_without_a_person_is_that_of_format_2(root):
    settings = load_dataset("custom", DatasetOptions(write_rows(root, "a.mp4,x"))).settings
    clip = Clip("a", "x", ClipSources("a", "a.npz", "a.mp4"), "")
    expected = hash_values("a.npz", "a.mp4", (0.0, None), False)
    assert compute_fingerprint(clip, "jfp", settings, str) == expected


def test_persons_of_one_video_share_a_subset(root, extract):
    rows = [f"{video}.mp4,{'xy'[track]},{track}" for video in "bcdefghijk" for track in (0, 1)]
    clips = load_dataset("custom", DatasetOptions(write_rows(root, *rows))).clips
    assert len({(clip.id[0], clip.splits) for clip in clips}) == 10
    assert len({clip.splits for clip in clips}) == 2
    rows = ["a.mp4,x,0,0,0.2,train", "a.mp4,y,1,0,0.2,train"]
    rows += ["a.mp4,x,0,0.2,0.4,train", "a.mp4,y,1,0.2,0.4,test"]
    _, shards = extract(write_rows(root, *rows, header="video,label,track,start,end,split"))
    split = read_split(shards, None, 0)
    assert (split.train_ids, split.leaked_ids) == (["a@0-0.2#0", "a@0-0.2#1"], ["a@0.2-0.4#0"])


def test_a_timeline_is_a_clip_table(root, extract, run, monkeypatch):
    monkeypatch.chdir(root)
    options = ["--window", 1, "--threshold", 0, "--per-person"]
    _, shards = extract(write_rows(root, header=run_jolo("predict", run, "a.mp4", *options).stdout))
    assert shards.ids == [f"a@0-0.4#{person}" for person in range(3)]
    assert np.array_equal(shards.read("a@0-0.4#2")[..., :2], POSES[:, [2]])


def test_show_draws_the_id_of_every_track(root, tmp_path, monkeypatch):
    captions = set()
    monkeypatch.setattr(
        "pipeline.visualization.drawing.Canvas.draw_skeleton",
        lambda canvas, pose, layout, track_id, caption: captions.add((pose[0, 0], caption)),
    )
    run_jolo("show", root / "a.mp4", "--out", tmp_path / "a.png")
    assert captions == {(32, "#0"), (96, "#1"), (160, "#2")}
