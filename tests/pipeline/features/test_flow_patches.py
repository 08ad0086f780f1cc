"""Flow patches against known motion: a texture that rotates about a translating joint."""

import json

import numpy as np
import pytest

from pipeline.datasets.types import ClipRange
from pipeline.errors import JoloError, NoPersonError
from pipeline.features import flow_patches
from pipeline.features.patch_geometry import ClipKeypoints
from pipeline.poses.layouts import LAYOUTS
from tests.helpers import (
    compute_texture,
    convert_to_rgb,
    create_grid,
    create_standing_poses,
    encode_video,
    estimate_rotation,
    extract_clip_features,
    save_poses,
    trim_by_stream_copy,
)

ANGULAR_VELOCITY = 1.2  # radians per second, clockwise
ANGLE_PER_PAIR = ANGULAR_VELOCITY / 15
TIMESTAMPS = np.arange(12) / 30


def create_rotating_clip(times, size=(160, 128), angles=None, zoom=1):
    """Return images, and keypoints with every joint at the center of rotation."""
    centers = (complex(*size) / 2) + zoom * (45 - 24j) * (times - times.mean())
    angles = ANGULAR_VELOCITY * times if angles is None else angles
    images = []
    for center, angle in zip(centers, angles, strict=True):
        left, top = int(center.real) - 28 * zoom, int(center.imag) - 28 * zoom
        positions = (create_grid(56 * zoom, 56 * zoom) + complex(left, top) - center) / zoom
        image = np.full((size[1], size[0], 3), 90, np.uint8)
        image[top : top + 56 * zoom, left : left + 56 * zoom] = convert_to_rgb(
            compute_texture(positions * np.exp(-1j * angle))
        )
        images.append(image)
    keypoints = np.stack([centers.real, centers.imag], axis=-1)[:, None, None]
    return images, np.repeat(keypoints, 14, axis=2)


def extract_jfp(directory, images, keypoints, name="clip.mp4", settings=None, **encoding):
    video, poses = encode_video(directory / name, images, **encoding), directory / "poses.npz"
    return extract_clip_features(
        video, save_poses(poses, keypoints), **{"patch_size": 32} | (settings or {})
    )["jfp"]


def assert_pure_rotation(jfp, angle_per_pair=ANGLE_PER_PAIR):
    assert estimate_rotation(jfp) == pytest.approx(angle_per_pair, rel=0.12)
    expected = 1j * angle_per_pair * 4 * (create_grid(8, 8) - (3.5 + 3.5j))
    assert np.abs(jfp[..., 0].astype(float) + 1j * jfp[..., 1] - expected).mean() < 0.3


@pytest.mark.parametrize("reader", ["av", "decord"])
def test_flow_has_the_rotation_of_each_pair_and_no_translation(tmp_path, reader):
    increments = np.zeros(24)
    increments[7:11], increments[15:17] = 0.04, -0.05  # relative to the previous frame
    clip = create_rotating_clip(np.arange(24) / 30, angles=increments.cumsum())
    jfp = extract_jfp(tmp_path, *clip, "clip.avi", {"reader": reader})
    assert jfp.shape == (11, 1, 14, 8, 8, 2) and jfp.dtype == np.float16
    assert_pure_rotation(jfp[3:5], 0.08)
    assert_pure_rotation(jfp[7], -0.1)
    assert np.abs(jfp[[0, 1, 2, 5, 6, 8, 9, 10]]).mean() < 0.05


@pytest.mark.parametrize(
    ("name", "size", "encoding"),
    [
        ("rotated.mp4", (160, 128), {"rotation": 90}),
        ("upside-down.mov", (160, 128), {"rotation": 180}),
        ("portrait.mp4", (96, 170), {}),
        ("odd.mkv", (161, 127), {"codec": "ffv1"}),
        ("odd-444.mp4", (161, 127), {"pixel_format": "yuv444p"}),
        ("ten-bit.mp4", (160, 128), {"codec": "libx265", "pixel_format": "yuv420p10le"}),
        ("gray.mkv", (160, 128), {"codec": "ffv1", "pixel_format": "gray"}),
        ("hevc.mp4", (160, 128), {"codec": "libx265"}),
        ("vp9.webm", (160, 128), {"codec": "libvpx-vp9"}),
        ("av1.mp4", (160, 128), {"codec": "libsvtav1"}),
        ("mjpeg.avi", (160, 128), {"codec": "mjpeg", "pixel_format": "yuvj420p"}),
        ("bt709.mp4", (160, 128), {"bt709": True}),
        ("broadcast.ts", (160, 128), {}),
    ],
)
def test_rotation_is_independent_of_video_format(tmp_path, name, size, encoding):
    jfp = extract_jfp(tmp_path, *create_rotating_clip(TIMESTAMPS, size), name, **encoding)
    assert len(jfp) == 5
    assert_pure_rotation(jfp)


def test_4k_with_large_patches(tmp_path):
    clip = create_rotating_clip(TIMESTAMPS[:5], (3840, 2160), zoom=8)
    options = {"preset": "ultrafast"}
    assert_pure_rotation(
        extract_jfp(tmp_path, *clip, settings={"patch_size": 256}, options=options)
    )


@pytest.mark.parametrize(("fps", "pair_count"), [(10, 4), (24, 5), (25, 5), (50, 8), (60, 7)])
def test_flow_magnitude_is_independent_of_frame_rate(tmp_path, fps, pair_count):
    jfp = extract_jfp(tmp_path, *create_rotating_clip(np.arange(fps // 2) / fps), fps=fps)
    assert len(jfp) == pair_count
    assert_pure_rotation(jfp)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
def test_variable_rate_video_is_sampled_by_timestamp(tmp_path, name):
    times = np.cumsum([0] + [0.017] * 12 + [0.1] * 3 + [0.033] * 6)
    jfp = extract_jfp(tmp_path, *create_rotating_clip(times), name, timestamps=times)
    assert len(jfp) == 3 + 3 + 3
    assert_pure_rotation(jfp)


def test_mp4_trimmed_by_stream_copy_aligns_with_its_poses(tmp_path):
    images, keypoints = create_rotating_clip(np.arange(24) / 30)
    video = trim_by_stream_copy(encode_video(tmp_path / "a.mp4", images), tmp_path / "b.mp4", 9)
    poses = save_poses(tmp_path / "b.npz", keypoints[9:])
    assert_pure_rotation(extract_clip_features(video, poses, patch_size=32)["jfp"])


def test_missing_joints_give_zeros_in_both_their_pairs(tmp_path):
    images, keypoints = create_rotating_clip(TIMESTAMPS)
    keypoints[4, 0, :4] = [(np.nan, 5), (np.inf, 5), (0, 0), (170, 60)]
    scores = np.ones((12, 1, 14))
    scores[4, 0, 4] = 0.01
    poses = save_poses(tmp_path / "a.npz", keypoints, scores=scores)
    video = encode_video(tmp_path / "a.mp4", images)
    jfp = extract_clip_features(video, poses, patch_size=32)["jfp"]
    assert not jfp[1:3, 0, :5].any()
    assert_pure_rotation(jfp[[0, 3, 4]])
    assert_pure_rotation(jfp[:, :, 5:])


def test_leading_frames_without_persons_preserve_frame_indices(tmp_path):
    images, keypoints = create_rotating_clip(TIMESTAMPS)
    keypoints[:5] = np.nan
    jfp = extract_jfp(tmp_path, images, keypoints)
    assert not jfp[:3].any()
    assert_pure_rotation(jfp[3:])


def test_clip_without_persons_raises(tmp_path):
    images, keypoints = create_rotating_clip(TIMESTAMPS)
    with pytest.raises(NoPersonError):
        extract_jfp(tmp_path, images, keypoints * np.nan)


@pytest.mark.parametrize("count_difference", [-2, -1, 1, 2])
def test_pose_count_within_tolerance_is_accepted(tmp_path, count_difference):
    images, keypoints = create_rotating_clip(np.arange(15) / 30)
    jfp = extract_jfp(tmp_path, images[:13], keypoints[: 13 + count_difference])
    assert len(jfp) == 6 and jfp[5].any() == (count_difference > 0)
    assert_pure_rotation(jfp[:5])


def test_pose_count_mismatch_reports_both_counts(tmp_path):
    images, keypoints = create_rotating_clip(TIMESTAMPS)
    with pytest.raises(JoloError, match=r"12 frames.* 9 poses"):
        extract_jfp(tmp_path, images, keypoints[:9])


def test_poses_at_another_resolution_are_rescaled(tmp_path):
    images, keypoints = create_rotating_clip(TIMESTAMPS)
    upscaled = (keypoints + 0.5) * 4 - 0.5
    with pytest.raises(JoloError, match="--pose-size"):
        extract_jfp(tmp_path, images, upscaled)
    assert_pure_rotation(
        extract_jfp(tmp_path, images, upscaled, settings={"pose_size": (640, 512)})
    )
    poses = save_poses(tmp_path / "sized.npz", upscaled, frame_size=(640, 512))
    assert_pure_rotation(extract_clip_features(tmp_path / "clip.mp4", poses, patch_size=32)["jfp"])


def test_kinetics_poses_are_interpolated_to_the_video_rate_and_size(tmp_path):
    images, keypoints = create_rotating_clip(np.arange(13) / 25)
    keypoints_30fps = np.stack(
        [np.interp(np.arange(15) / 30, np.arange(13) / 25, axis) for axis in keypoints[:, 0, 0].T],
        1,
    )
    persons = [{"pose": [*(xy / (160, 128))] * 18, "score": [0.9] * 18} for xy in keypoints_30fps]
    for person in persons:
        person["pose"][-2:] = 0.1, 0.1  # offset one ear, so that the pose has a nonzero extent
    data = [{"frame_index": i + 1, "skeleton": [person]} for i, person in enumerate(persons)]
    (poses := tmp_path / "a.json").write_text(json.dumps({"data": data}))
    video = encode_video(tmp_path / "a.mp4", images, fps=25)
    settings = {"patch_size": 32, "poses_by_time": True, "layout": LAYOUTS["openpose18"]}
    actual = extract_clip_features(video, poses, ("jfp", "jap"), **settings)
    assert_pure_rotation(actual["jfp"][:5])
    exact_poses = save_poses(tmp_path / "a.npz", keypoints)
    expected = extract_clip_features(video, exact_poses, ("jap",), patch_size=32)
    assert np.abs(actual["jap"][:6].astype(int) - expected["jap"][:6]).max() <= 1


def test_default_patch_size_is_the_mean_bone_length(tmp_path):
    images = [
        convert_to_rgb(compute_texture(create_grid(160, 128) * np.exp(0.02j * i))) for i in range(4)
    ]
    keypoints = create_standing_poses(4)
    bones = [
        np.hypot(*(keypoints[0, 0, a] - keypoints[0, 0, b])) for a, b in LAYOUTS["jolo14"].bones
    ]
    files = encode_video(tmp_path / "a.mp4", images), save_poses(tmp_path / "a.npz", keypoints)
    default, explicit = (
        extract_clip_features(*files, patch_size=size)["jfp"]
        for size in (None, float(np.mean(bones)))
    )
    assert default.any() and np.abs(default - explicit).max() < 0.01


def test_time_range_matches_a_trimmed_video(tmp_path):
    images, keypoints = create_rotating_clip(np.arange(30) / 30, angles=np.arange(30) ** 2 / 900)
    lossless = {"codec": "ffv1", "name": "clip.mkv"}
    settings = {"time_range": ClipRange(0.3, 0.8)}
    actual = extract_jfp(tmp_path, images, keypoints, settings=settings, **lossless)
    expected = extract_jfp(tmp_path, images[9:24], keypoints[9:24], **lossless)
    assert actual == pytest.approx(expected, abs=0.02)


def test_flow_is_independent_of_batch_size(tmp_path, monkeypatch):
    clip = create_rotating_clip(TIMESTAMPS)
    expected = extract_jfp(tmp_path, *clip)
    monkeypatch.setattr(flow_patches, "_MAX_BATCH_CROPS", 42)
    assert np.array_equal(extract_jfp(tmp_path, *clip), expected)


def test_smoothed_patches_with_their_mean_measure_motion_despite_jitter(tmp_path):
    """The texture moves 1 px a frame to the right, and the joints only jitter by 2 px."""
    images = [convert_to_rgb(compute_texture(create_grid(160, 128) - i)) for i in range(30)]
    video, keypoints = encode_video(tmp_path / "a.mp4", images), create_standing_poses(30)
    keypoints[..., 0] += 2 * np.cos(np.pi * np.arange(30) / 2)[:, None, None]
    poses = save_poses(tmp_path / "a.npz", keypoints)
    options = {"patch_size": 32, "patch_smoothing": 0.07, "keep_mean_flow": True}
    flow = extract_clip_features(video, poses, **options)["jfp"].astype(float)
    assert np.abs(flow[3:-3].mean(axis=(1, 2, 3, 4)) - (2, 0)).max() < 0.2


def test_the_patch_scale_multiplies_the_mean_bone_length():
    anchors = np.tile(np.float32([(0, 0), (6, 8)]), (3, 1, 1, 1))
    assert ClipKeypoints(np.arange(3.0), anchors, [(1, 0)], None, 2).resolved_patch_size == 20
