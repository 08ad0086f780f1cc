import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

from pipeline.errors import JoloError, VideoError
from pipeline.video.decoders import open_video
from pipeline.video.frame import Orientation, crop_regions
from pipeline.video.pyav import PyavFrame
from tests.helpers import (
    PROJECT_DIRECTORY,
    compute_texture,
    convert_to_rgb,
    corrupt_packet,
    create_grid,
    encode_video,
    trim_by_stream_copy,
)

ORIGIN = np.zeros((1, 2), np.int64)
parametrize_readers = pytest.mark.parametrize("reader", ["av", "decord"])


def generate_indexed_images(frame_count, width=160, height=96):
    """Yield images with their index encoded as binary bars above a moving texture."""
    for index in range(frame_count):
        levels = compute_texture(create_grid(width, height) + 2 * index)
        levels[:16, :80] = np.repeat([255 * (index >> bit & 1) for bit in range(10)], 8)
        yield convert_to_rgb(levels)


def decode_indices(video):
    bars = (frame.crop_gray(ORIGIN, 80)[0, 8, 4::8] for frame in video.read_frames())
    return [int((bar > 128) @ (1 << np.arange(10))) for bar in bars]


@parametrize_readers
@pytest.mark.parametrize(
    ("name", "frame_count", "options"),
    [
        ("long-h264.avi", 300, {"options": {"g": "250", "crf": "23"}}),
        ("mpeg4.avi", 40, {"codec": "mpeg4"}),
        ("h264.mp4", 40, {}),
        ("h264.mkv", 40, {}),
        ("vp9.webm", 40, {"codec": "libvpx-vp9"}),
        *((f"rotated-{turn}.mp4", 6, {"rotation": turn}) for turn in (90, 180, 270)),
    ],
)
def test_frames_are_decoded_upright_and_in_order(tmp_path, reader, name, frame_count, options):
    video = open_video(
        encode_video(tmp_path / name, generate_indexed_images(frame_count), **options), reader
    )
    assert video.size == (160, 96)
    assert video.timestamps == pytest.approx(np.arange(frame_count) / 30, abs=1e-3)
    assert decode_indices(video) == list(range(frame_count))


@parametrize_readers
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bt709": True},
        {"codec": "mjpeg", "pixel_format": "yuvj420p"},
        {"pixel_format": "yuv420p10le"},
    ],
)
def test_gray_is_full_range_bt601_luma_and_color_is_rgb(tmp_path, reader, options):
    colors = np.uint8([(0, 0, 0), (255, 255, 255), (220, 30, 30), (30, 220, 30), (30, 30, 220)])
    image = np.tile(np.repeat(colors, 32, axis=0), (64, 1, 1))
    path = encode_video(tmp_path / "bars.mp4", [image] * 2, **options)
    frame, _ = open_video(path, reader).read_frames()
    corners = np.array([(32 * bar + 12, 20) for bar in range(5)])
    luma = colors @ (0.299, 0.587, 0.114)
    assert frame.crop_gray(corners, 8).mean(axis=(1, 2)) == pytest.approx(luma, abs=3)
    assert pytest.approx(colors, abs=5) == frame.crop_rgb(corners, 8).mean(axis=(2, 3)).T


def test_nv12_and_planar_frames_give_equal_crops():
    image = np.dstack(
        [convert_to_rgb(compute_texture(create_grid(100, 60), seed))[..., 0] for seed in range(3)]
    )
    planar = av.VideoFrame.from_ndarray(image, "rgb24").reformat(format="yuv420p")
    corners = np.array([(-4, 3), (45, 80)])
    expected, actual = (
        PyavFrame(f, Orientation(1)) for f in (planar, planar.reformat(format="nv12"))
    )
    assert np.array_equal(actual.crop_rgb(corners, 20), expected.crop_rgb(corners, 20))


def test_crops_outside_the_frame_are_edge_padded():
    plane = np.arange(12, dtype=np.uint8).reshape(3, 4)
    crops = crop_regions(plane, np.array([(-2, -2)]), 8, 0)
    assert np.array_equal(crops[0], np.pad(plane, 3, "edge")[1:9, 1:9])


@pytest.fixture(scope="module", params=["h264.avi", "mpeg4.avi", "h264.mp4", "h264.mkv"])
def intact_video(request, tmp_path_factory):
    options = {"codec": "mpeg4"} if "mpeg4" in request.param else {}
    muxing = {"movflags": "faststart"} if "mp4" in request.param else {}
    path = tmp_path_factory.mktemp("intact") / request.param
    return encode_video(path, generate_indexed_images(120), container_options=muxing, **options)


@parametrize_readers
@pytest.mark.parametrize("corruption", ["truncated", "zeroed"])
def test_corrupt_file_raises(tmp_path, intact_video, reader, corruption):
    content = bytearray(intact_video.read_bytes())
    middle, length = len(content) // 2, len(content) // 12
    if corruption == "truncated":
        del content[middle:]
    else:
        content[middle : middle + length] = bytes(length)
    (path := tmp_path / intact_video.name).write_bytes(content)
    with pytest.raises(VideoError, match=r"truncated|corrupt|cannot decode"):
        decode_indices(open_video(path, reader))


@parametrize_readers
def test_corrupt_packet_raises(tmp_path, reader):
    path = encode_video(tmp_path / "a.avi", generate_indexed_images(40), codec="mpeg4")
    corrupt_packet(path, path, 24)
    with pytest.raises(VideoError, match=r"corrupt"):
        decode_indices(open_video(path, reader))


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (b"some text" * 99, "not a video")])
def test_non_video_file_error_states_the_cause(tmp_path, content, cause):
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(VideoError, match=cause):
        open_video(tmp_path / "a.mp4")


def test_pyav_decodes_videos_that_decord_rejects(tmp_path):
    stream = encode_video(tmp_path / "a.ts", generate_indexed_images(70))
    source = encode_video(tmp_path / "a.mp4", generate_indexed_images(70))
    trimmed = trim_by_stream_copy(source, tmp_path / "b.mp4", 15)
    for path, first_index in ((stream, 0), (trimmed, 15)):
        assert decode_indices(open_video(path)) == list(range(first_index, 70))
        with pytest.raises(VideoError, match="use --reader av"):
            open_video(path, "decord")


def test_frame_size_above_the_limit_raises(tmp_path):
    path = encode_video(tmp_path / "wide.mkv", [np.zeros((16, 8200, 3), np.uint8)], codec="ffv1")
    with pytest.raises(JoloError, match="limit is 8,192"):
        open_video(path)


def test_image_directory_is_read_in_numeric_order(tmp_path):
    for index, image in enumerate(generate_indexed_images(12)):
        Image.fromarray(image).save(tmp_path / f"frame{index}.png")
    (tmp_path / "._frame0.png").write_bytes(b"AppleDouble metadata")
    assert decode_indices(open_video(tmp_path)) == list(range(12))


def test_torch_matmul_works_after_importing_decord():
    program = (
        "from pipeline.video.decord import import_decord; import_decord(); import torch;"
        "print(int((torch.ones(300, 300) @ torch.ones(300, 300))[0, 0]))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=PROJECT_DIRECTORY)
    assert output.split() == [b"300"]


def test_metadata_that_is_not_utf8_is_ignored(tmp_path):
    path = encode_video(tmp_path / "a.mkv", generate_indexed_images(4))
    content = path.read_bytes()
    assert b"Lavf" in content
    path.write_bytes(content.replace(b"Lavf", b"\xe9\xff\xfe\xe0"))
    assert decode_indices(open_video(path)) == [0, 1, 2, 3]
