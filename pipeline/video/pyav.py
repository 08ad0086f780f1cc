"""The default reader: PyAV."""

from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.errors import VideoError
from pipeline.utils.limits import MAX_FRAME_SIZE, require_within_limit
from pipeline.video.frame import (
    BT601,
    BT709,
    ColorSpace,
    Frame,
    Orientation,
    RgbFrame,
    VideoDecoder,
    YuvPlanes,
)
from pipeline.video.probe import VideoMetadata, open_video_stream, probe_video, read_packets

if TYPE_CHECKING:
    from pipeline.video.nvdec import NvdecReader

_LUMA_COEFFICIENTS = {1: BT709, 2: BT601, 5: BT601, 6: BT601}  # by FFmpeg's code; 2 is untagged
_FULL_RANGE = 2
_MPEG2_SEQUENCE_HEADER = b"\x00\x00\x01\xb3"  # followed by three bytes of frame size


def open_video(path: Path, nvdec: "NvdecReader | None" = None) -> VideoDecoder:
    metadata = probe_video(path)
    read_frames = nvdec.read_frames if nvdec else _read_frames
    return VideoDecoder(path, metadata.size, metadata.timestamps, partial(read_frames, metadata))


def _read_frames(metadata: VideoMetadata) -> Iterator[Frame]:
    with open_video_stream(metadata.path) as stream:
        packets = read_packets(metadata.path, stream, metadata.not_coded_indices)
        for frame in decode_frames(metadata, packets, stream.codec_context):
            if (frame.width, frame.height) != metadata.coded_size:
                frame = frame.reformat(*metadata.coded_size, interpolation="BICUBIC")
            yield PyavFrame(frame, metadata.orientation)


def decode_frames(metadata: VideoMetadata, packets: Iterator[Any], decoder: Any) -> Iterator[Any]:
    """Yield exactly the PyAV frames that `metadata` lists, or raise VideoError."""
    path, index, frame_count = metadata.path, 0, len(metadata.timestamps)
    if not decoder.is_open:
        decoder.thread_count = 1  # workers occupy every core, and frame threads suppress errors
        decoder.options = {"err_detect": "explode"}
    for frame in _decode_packets(decoder, metadata.codec, packets):
        if frame.is_corrupt:
            raise VideoError(f"{path}: corrupt at frame {index}")
        if (size := (frame.width, frame.height)) != metadata.coded_size:
            if not index:
                raise VideoError(f"{path}: frame 0 has size {size}, expected {metadata.coded_size}")
            require_within_limit(path, "pixels per side", max(size), MAX_FRAME_SIZE)
        index += 1
        if index <= frame_count:
            yield frame
    if index != frame_count:
        raise VideoError(f"{path}: corrupt: {frame_count} frames stored but {index} decoded")


def _decode_packets(decoder: Any, codec: str, packets: Iterator[Any]) -> Iterator[Any]:
    is_mpeg2, previous_size_field = codec in ("mpeg1video", "mpeg2video"), b""
    for packet in packets:
        if is_mpeg2 and (header := bytes(memoryview(packet)[:7])).startswith(
            _MPEG2_SEQUENCE_HEADER
        ):
            if previous_size_field not in (b"", header[4:]):
                yield from decoder.decode(None)  # a size change discards the delayed frame
                decoder.flush_buffers()
            previous_size_field = header[4:]
        yield from decoder.decode(packet)
    yield from decoder.decode(None)


def get_color_space(frame: Any) -> ColorSpace | None:
    """Return None unless the planes can be cropped directly: 8-bit 4:2:0 with even dimensions."""
    pixel_format = (frame.sw_format or frame.format).name
    coefficients = _LUMA_COEFFICIENTS.get(frame.colorspace)
    is_odd = frame.width % 2 or frame.height % 2
    if pixel_format not in ("yuv420p", "yuvj420p", "nv12") or not coefficients or is_odd:
        return None
    return ColorSpace(coefficients, pixel_format == "yuvj420p" or frame.color_range == _FULL_RANGE)


class PyavFrame(RgbFrame):
    """A frame in host memory. Its planes are mapped on first use, since most frames are skipped."""

    def __init__(self, frame: Any, orientation: Orientation) -> None:
        super().__init__(lambda: orientation.transform_image(frame.to_ndarray(format="rgb24")))
        self._frame, self._orientation = frame, orientation

    def crop_rgb(self, corners: np.ndarray, size: int) -> np.ndarray:
        return self._yuv.crop_rgb(corners, size) if self._yuv else super().crop_rgb(corners, size)

    def crop_gray(self, corners: np.ndarray, size: int) -> np.ndarray:
        if self._yuv and self._yuv.color_space.is_bt601:
            return self._yuv.crop_luma(corners, size)
        return super().crop_gray(corners, size)

    @cached_property
    def _yuv(self) -> YuvPlanes | None:
        if (color_space := get_color_space(self._frame)) is None:
            return None
        arrays = [
            np.ndarray((plane.height, plane.line_size), np.uint8, plane)
            for plane in self._frame.planes
        ]
        if len(arrays) == 2:  # NV12 interleaves U and V
            arrays = [arrays[0], arrays[1][:, 0::2], arrays[1][:, 1::2]]
        width = self._frame.width
        y, u, v = arrays[0][:, :width], arrays[1][:, : width // 2], arrays[2][:, : width // 2]
        y, u, v = map(self._orientation.transform_image, (y, u, v))
        return YuvPlanes((y, u, v), color_space)
