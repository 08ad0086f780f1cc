"""Poses at another size or frame rate, against a textured figure that crosses a static scene."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from pipeline.config import FeatureConfig
from pipeline.datasets.types import FULL_CLIP_RANGE, ClipRange, ClipSources
from pipeline.errors import VideoError
from pipeline.features import pose_validation
from pipeline.features.source_reader import DecoderOptions, SourceReader
from pipeline.poses.layouts import JOLO14
from tests.helpers import (
    STANDING_POSE,
    compute_texture,
    convert_to_rgb,
    create_grid,
    create_standing_poses,
    encode_video,
    save_poses,
)

SETTINGS = FeatureConfig("custom", JOLO14, 2)


def write_walking_video(path, start=(60, 70), velocity=1.5, scale=1, **encoding):
    """Write 30 frames of 160x128, and return the path and the figure's keypoints."""
    grid, images = create_grid(160, 128), []
    centers = np.float32(start) + np.outer(np.arange(30), (velocity, 0))
    for center in centers:
        offsets = (grid - complex(*center)) / scale
        is_figure = (abs(offsets.real) < 30) & (abs(offsets.imag) < 52)
        levels = np.where(is_figure, compute_texture(offsets, 1), compute_texture(grid))
        images.append(convert_to_rgb(levels))
    keypoints = STANDING_POSE * scale + centers[:, None, None]
    return encode_video(path, images, **encoding), keypoints


@pytest.fixture(scope="module")
def walking_clip(tmp_path_factory):
    return write_walking_video(tmp_path_factory.mktemp("walking") / "a.mp4")


@pytest.fixture(scope="module")
def blank_video(tmp_path_factory):
    path = tmp_path_factory.mktemp("blank") / "a.mp4"
    return encode_video(path, np.zeros((30, 128, 160, 3), np.uint8), fps=10)


def create_reader(video, poses, reader="av", **overrides):
    sources = ClipSources("a", str(poses), str(video))
    return SourceReader(sources, replace(SETTINGS, **overrides), DecoderOptions(reader))


def read_skeleton(video, poses, **overrides):
    return create_reader(video, poses, **overrides).get_skeleton(FULL_CLIP_RANGE)


def save_alphapose_json(path, keypoints):
    rows = np.insert(keypoints[:, 0], 2, 1, axis=-1).reshape(len(keypoints), -1).tolist()
    path.write_text(json.dumps([{"image_id": i, "keypoints": row} for i, row in enumerate(rows)]))
    return path


@pytest.mark.parametrize("scale", [0.25, 0.5, 1.5, 3])
def test_rescaled_poses_are_rejected_with_their_size(tmp_path, walking_clip, scale):
    video, keypoints = walking_clip
    poses = save_poses(tmp_path / "a.npz", (keypoints + 0.5) * scale - 0.5)
    size = round(160 * scale), round(128 * scale)
    with pytest.raises(VideoError, match=rf"about {size[0]}x{size[1]}\. Pass --pose-size"):
        read_skeleton(video, poses)
    skeleton = read_skeleton(video, poses, pose_size=size)
    assert skeleton.joints[..., :2] == pytest.approx(keypoints, abs=1e-3)
    assert read_skeleton(video, poses, pose_size=(160, 128)).frame_size == (160, 128)


@pytest.mark.parametrize(
    "figure",
    [
        {"start": (20, 30), "velocity": 1, "scale": 0.4},
        {"start": (60, 130), "scale": 2},
        {"start": (110, 130), "velocity": 1, "scale": 2},
    ],
    ids=["corner", "close-up", "close-up at the right edge"],
)
def test_unusual_framing_is_accepted(tmp_path, figure):
    video, keypoints = write_walking_video(tmp_path / "a.mp4", **figure)
    skeleton = read_skeleton(video, save_poses(tmp_path / "a.npz", keypoints))
    assert skeleton.joints[..., :2] == pytest.approx(keypoints)


def test_geometry_decides_if_the_video_has_no_motion(tmp_path, blank_video):
    close_up = save_poses(tmp_path / "a.npz", create_standing_poses(30, y=130, scale=2))
    assert len(read_skeleton(blank_video, close_up).joints) == 30
    with pytest.raises(VideoError, match="36% of the joints lie outside"):
        read_skeleton(blank_video, save_poses(tmp_path / "b.npz", create_standing_poses(30) * 1.5))
    with pytest.raises(VideoError, match="15 poses fit about 5 fps"):
        halved = save_alphapose_json(tmp_path / "a.json", create_standing_poses(15))
        read_skeleton(blank_video, halved)
    at_edge = save_alphapose_json(tmp_path / "b.json", create_standing_poses(15, x=15))
    assert len(read_skeleton(blank_video, at_edge).joints) == 15


def test_ordinary_clip_is_not_decoded(tmp_path, walking_clip, monkeypatch):
    monkeypatch.delattr(pose_validation, "_read_thumbnails")
    video, keypoints = walking_clip
    assert (
        len(read_skeleton(video, save_alphapose_json(tmp_path / "a.json", keypoints)).joints) == 30
    )


@pytest.mark.parametrize("fps", [10, 15, 20])
def test_subsampled_poses_are_rejected_with_their_rate(tmp_path, walking_clip, fps):
    video, keypoints = walking_clip
    poses = save_alphapose_json(tmp_path / "a.json", keypoints[np.arange(fps) * 30 // fps])
    reader = create_reader(video, poses)
    for read, argument in (
        (reader.get_skeleton, FULL_CLIP_RANGE),
        (reader.get_aligned_video, "jfp"),
    ):
        with pytest.raises(VideoError, match=f"30 fps, but its {fps} poses fit about {fps} fps"):
            read(argument)


def test_poses_that_end_early_at_the_full_rate_are_accepted(tmp_path, walking_clip):
    video, keypoints = walking_clip
    skeleton = read_skeleton(video, save_alphapose_json(tmp_path / "a.json", keypoints[:15]))
    assert skeleton.joints[..., :2] == pytest.approx(keypoints[:15])


def test_skeleton_is_validated_if_decord_rejects_the_video(tmp_path):
    video, keypoints = write_walking_video(tmp_path / "a.ts")
    skeleton = read_skeleton(video, save_poses(tmp_path / "a.npz", keypoints), reader="decord")
    assert skeleton.frame_size == (160, 128)
    with pytest.raises(VideoError, match=r"30 frames.* 20 poses"):
        read_skeleton(video, save_poses(tmp_path / "a.npz", keypoints[:20]), reader="decord")


def save_3d_poses(path, frame_count):
    keypoints = np.insert(create_standing_poses(frame_count), 2, 3, axis=-1)
    np.savez(path, keypoints_3d=keypoints, layout="jolo14")
    return path


def test_3d_skeleton_length_is_validated_except_in_public_datasets(tmp_path, blank_video):
    poses = save_3d_poses(tmp_path / "a.npz", 20)
    assert len(read_skeleton(blank_video, poses, dimensions=3, dataset="ntu60").joints) == 20
    with pytest.raises(VideoError, match=r"30 frames.* 20 poses"):
        read_skeleton(blank_video, poses, dimensions=3)


def test_3d_poses_have_the_timestamps_of_the_video(tmp_path, blank_video):
    reader = create_reader(blank_video, save_3d_poses(tmp_path / "a.npz", 30), dimensions=3)
    assert reader.pose_timestamps == pytest.approx(np.arange(30) / 10)
    assert len(reader.get_skeleton(ClipRange(1, 2)).joints) == 10


def test_poses_have_the_timestamps_of_depth_frames(tmp_path):
    for index in range(6):
        Image.fromarray(np.ones((8, 8), np.uint16)).save(tmp_path / f"{index}.png")
    sources = ClipSources("a", str(save_3d_poses(tmp_path / "a.npz", 6)), depth=str(tmp_path))
    reader = SourceReader(sources, replace(SETTINGS, dimensions=3, depth_as_grey=True, fps=10))
    assert reader.pose_timestamps == pytest.approx(np.arange(6) / 30)
