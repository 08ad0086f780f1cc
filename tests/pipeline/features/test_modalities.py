import numpy as np
import pytest
from PIL import Image

from pipeline.poses.layouts import LAYOUTS
from pipeline.shards.format import decode_stored_array
from pipeline.video import pyav
from tests.helpers import (
    create_kinect_body,
    create_standing_poses,
    encode_video,
    extract_clip_features,
    format_ntu_skeleton,
    save_poses,
)

RED, BLUE = (220, 30, 30), (30, 30, 220)


def test_appearance_patches_contain_the_colors_around_each_joint(tmp_path):
    image = np.zeros((128, 160, 3), np.uint8)
    image[:, :80], image[:, 80:] = RED, BLUE
    video = encode_video(tmp_path / "a.mp4", [image] * 5)
    poses = save_poses(tmp_path / "a.npz", create_standing_poses(5, 79.5))
    jap = extract_clip_features(video, poses, ("jap",))["jap"]
    assert jap.shape == (3, 1, 14, 8, 8, 3)
    nose, right_wrist = jap[0, 0, 0].astype(int), jap[0, 0, 4].astype(int)
    assert np.abs(nose[:, :3] - RED).max() < 8 and np.abs(nose[:, 5:] - BLUE).max() < 8
    assert np.abs(right_wrist - RED).max() < 8


def extract_depth_patches(directory, distance):
    """Extract a planar body, with the top rows 20 cm nearer and the left columns missing."""
    directory.mkdir()
    body = create_kinect_body(0)
    (poses := directory / "a.skeleton").write_text(format_ntu_skeleton([[(1, body)]] * 4))
    depth = np.full((424, 512), distance, np.uint16)
    depth[:150], depth[:, :240] = distance - 200, 0
    for frame in range(4):
        Image.fromarray(depth).save(directory / f"MDepth-{frame + 1:08}.png")
    kinect = {"layout": LAYOUTS["kinect25"], "dimensions": 3}
    return extract_clip_features(None, poses, ("jdp",), depth=directory, **kinect)["jdp"]


def test_depth_patches_are_body_relative_meters_at_any_distance(tmp_path):
    near, far = (
        extract_depth_patches(tmp_path / "near", 2000),
        extract_depth_patches(tmp_path / "far", 4000),
    )
    assert near.shape == (2, 1, 14, 8, 8, 1)
    assert np.array_equal(near, far)
    assert (near.min(), np.median(near), near.max()) == pytest.approx((-0.2, 0, 1), abs=0.001)


def test_person_crops_contain_both_persons(tmp_path):
    image = np.zeros((240, 640, 3), np.uint8)
    image[70:170, 120:180], image[70:170, 420:480] = RED, BLUE
    keypoints = np.concatenate(
        [create_standing_poses(20, 150, 120), create_standing_poses(20, 450, 120)], axis=1
    )
    video = encode_video(tmp_path / "a.mp4", [image] * 20)
    poses = save_poses(tmp_path / "a.npz", keypoints)
    stored = extract_clip_features(video, poses, ("rgb",), crop_size=96)["rgb"]
    crops = decode_stored_array("rgb", stored).astype(int)
    assert crops.shape == (16, 96, 96, 3) and stored.nbytes < crops.size / 10
    red, blue = (
        (np.abs(crops - color).max(axis=-1) < 40).mean(axis=(1, 2)) for color in (RED, BLUE)
    )
    assert red.min() > 0.02 and red == pytest.approx(blue, rel=0.15)


def test_several_modalities_decode_the_video_once(dataset, monkeypatch):
    calls, frame_class = [], pyav.PyavFrame
    monkeypatch.setattr(pyav, "PyavFrame", lambda *frame: calls.append(1) or frame_class(*frame))
    stem = dataset / "squat/s0-0"
    features = extract_clip_features(
        stem.with_suffix(".mp4"), stem.with_suffix(".npz"), ("jfp", "jap", "rgb")
    )
    assert len(features) == 3 and len(calls) == 32
