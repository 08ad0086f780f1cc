"""Not-coded packets, display matrices, size changes and raw streams."""

from fractions import Fraction

import av
import numpy as np
import pytest

from pipeline.errors import VideoError
from pipeline.video.decoders import open_video
from tests.helpers import encode_video
from tests.host_kernel import HostDevice, SoftwareNvdecReader
from tests.pipeline.video.test_decoders import ORIGIN, decode_indices, generate_indexed_images

IMAGES = list(generate_indexed_images(10))
VOP_START_CODE = b"\x00\x00\x01\xb6"
DIVX_USER_DATA = b"\x00\x00\x01\xb2DivX503b1393p"
# P-VOP, modulo_time_base 0, marker, a 5-bit time increment, marker, vop_coded 0, stuffing.
N_VOP = VOP_START_CODE + int("01" "0" "1" "11101" "1" "0" "01111", 2).to_bytes(2)  # fmt: skip


@pytest.fixture(params=["cpu", "nvdec"])
def nvdec(request, library):
    return SoftwareNvdecReader(HostDevice(library)) if request.param == "nvdec" else None


def add_display_matrix(source, a, b, c, d):
    path = source.with_stem("oriented")
    with av.open(str(source)) as input_file, av.open(str(path), "w") as output_file:
        stream = output_file.add_stream_from_template(input_file.streams.video[0])
        stream.set_display_matrix([a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30])
        for packet in filter(lambda packet: packet.size, input_file.demux()):
            packet.stream = stream
            output_file.mux(packet)
    return path


def rewrite_packets(source, transform):
    """Mux `transform(payloads)`, one per tick, in the container of `source`. None is no packet."""
    target = source.with_stem("rewritten")
    with av.open(str(source)) as input_file, av.open(str(target), "w") as output_file:
        stream = output_file.add_stream_from_template(input_file.streams.video[0])
        stream.time_base = Fraction(1, 30)
        payloads = [bytes(packet) for packet in input_file.demux() if packet.size]
        for tick, payload in enumerate(transform(payloads)):
            if payload is not None:
                packet = av.Packet(payload)
                packet.stream, packet.time_base = stream, Fraction(1, 30)
                packet.pts, packet.dts, packet.is_keyframe = tick, tick, tick == 0
                output_file.mux(packet)
    return target


@pytest.mark.parametrize(
    ("codec", "index", "payload", "expected_ticks"),
    [
        ("mpeg4", 1, b"\x7f", range(10)),
        ("libx264", 1, b"\x7f", range(10)),
        ("mpeg4", 4, b"\x7f", [0, 1, 2, 3, 5, 6, 7, 8, 9, 10]),
        ("mpeg4", 4, N_VOP, [0, 1, 2, 3, 5, 6, 7, 8, 9, 10]),
        ("mpeg4", 4, None, [0, 1, 2, 3, 5, 6, 7, 8, 9, 10]),
        ("mpeg4", 10, N_VOP, range(10)),
        ("mpeg4", 10, b"", range(10)),
    ],
)
def test_not_coded_packet_is_no_frame(tmp_path, nvdec, codec, index, payload, expected_ticks):
    source = encode_video(tmp_path / "a.avi", IMAGES, codec=codec)
    path = rewrite_packets(source, lambda p: [*p[:index], payload, *p[index:]])
    video = open_video(path, nvdec=nvdec)
    assert decode_indices(video) == list(range(10))
    assert video.timestamps * 30 == pytest.approx(list(expected_ticks))


def test_packed_b_frames_are_decoded_in_order(tmp_path):
    def pack_b_frames(payloads):
        packed = [payloads[0].replace(VOP_START_CODE, DIVX_USER_DATA + VOP_START_CODE, 1), b"\x7f"]
        for p_frame, b_frame in zip(payloads[1::2], payloads[2::2], strict=True):
            packed += [p_frame + b_frame, N_VOP]
        return packed

    source = encode_video(tmp_path / "a.avi", IMAGES[:9], codec="mpeg4", options={"bf": "1"})
    video = open_video(path := rewrite_packets(source, pack_b_frames))
    assert decode_indices(video) == list(range(9))
    assert video.timestamps * 30 == pytest.approx(range(9))
    with pytest.raises(VideoError, match=r"not-coded packets.*--reader av"):
        open_video(path, "decord")


def test_short_coded_packets_are_frames(tmp_path):
    path = encode_video(tmp_path / "a.avi", np.zeros((6, 32, 32, 3), np.uint8), codec="mpeg4")
    assert len(list(open_video(path).read_frames())) == 6


def test_avi_truncated_between_packets_raises(tmp_path):
    path = encode_video(tmp_path / "a.avi", IMAGES, codec="mpeg4")
    with av.open(str(path)) as file:
        offset = list(file.demux())[5].pos - 8  # the size of a chunk header
    path.write_bytes(path.read_bytes()[:offset])
    with pytest.raises(VideoError, match="truncated"):
        open_video(path)


def test_invisible_vp8_frame_is_not_counted(tmp_path):
    encoding = {"codec": "libvpx", "options": {"crf": "2", "b": "5M"}}
    source = encode_video(tmp_path / "a.webm", IMAGES, **encoding)
    path = rewrite_packets(source, lambda p: [*p[:4], bytes([p[4][0] & ~0x10]) + p[4][1:], *p[5:]])
    assert decode_indices(open_video(path)) == [0, 1, 2, 3, 5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("a", "b", "c", "d"),
    [m for u in (1, -1) for v in (1, -1) for m in ((u, 0, 0, v), (0, u, v, 0))],
)
def test_display_matrix_is_applied(tmp_path, nvdec, a, b, c, d):
    path = add_display_matrix(encode_video(tmp_path / "a.mp4", IMAGES[5:7]), a, b, c, d)
    y, x = np.mgrid[:96, :160]
    columns, rows = a * x + c * y, b * x + d * y  # ISO 14496-12, section 6.2.2
    expected = np.zeros((np.ptp(rows) + 1, np.ptp(columns) + 1))
    expected[rows - rows.min(), columns - columns.min()] = IMAGES[5][..., 0]

    video = open_video(path, nvdec=nvdec)
    frame = next(video.read_frames())
    assert video.size == expected.shape[::-1]
    assert abs(frame.to_rgb_array()[..., 1] - expected).mean() < 2
    assert abs(frame.crop_gray(ORIGIN, 90)[0] - expected[:90, :90]).mean() < 2
    if a * d < b * c:
        with pytest.raises(VideoError, match=r"reflection.*--reader av"):
            open_video(path, "decord")


@pytest.mark.parametrize(
    ("suffix", "codec"), [("ts", "libx264"), ("h264", "libx264"), ("mpg", "mpeg2video")]
)
def test_concatenated_video_is_rescaled_to_its_first_size(tmp_path, nvdec, suffix, codec):
    enlarged = [image.repeat(2, axis=0).repeat(2, axis=1) for image in IMAGES[3:]]
    path = tmp_path / f"a.{suffix}"
    parts = [
        encode_video(path, images, codec=codec).read_bytes() for images in (IMAGES[:3], enlarged)
    ]
    path.write_bytes(b"".join(parts))
    video = open_video(path, nvdec=nvdec)
    assert video.size == (160, 96)
    assert video.timestamps * 30 == pytest.approx(range(10))
    if nvdec:
        with pytest.raises(VideoError, match="only the CPU decoder rescales"):
            decode_indices(video)
    else:
        assert decode_indices(video) == list(range(10))


def test_transport_stream_with_lost_packets_raises(tmp_path):
    path = encode_video(tmp_path / "a.ts", IMAGES)
    content = path.read_bytes()
    path.write_bytes(content[: 188 * 10] + content[188 * 12 :])
    with pytest.raises(VideoError, match="corrupt"):
        decode_indices(open_video(path))


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("h264", "libx264"), ("m1v", "mpeg1video"), ("vob", "mpeg2video"), ("wmv", "wmv2")],
)
def test_frame_rate_is_read_from_the_stream(tmp_path, suffix, codec):
    video = open_video(encode_video(tmp_path / f"a.{suffix}", IMAGES, codec=codec, fps=50))
    assert decode_indices(video) == list(range(10))
    assert video.timestamps * 50 == pytest.approx(range(10))
