"""Decoding on NVDEC through PyAV, with decoders that are reused between videos."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from av.codec.hwaccel import HWAccel

from pipeline.errors import JoloError, NvdecUnusableError, VideoError
from pipeline.utils.cuda import CudaDevice
from pipeline.video.decoders import open_video
from pipeline.video.device_frame import DeviceFrame, DevicePlanes
from pipeline.video.frame import Frame
from pipeline.video.probe import VideoMetadata, open_video_stream, read_packets
from pipeline.video.pyav import decode_frames, get_color_space

_MAX_DECODER_COUNT = 3  # per thread; each holds its reference frames in GPU memory
# The parameters that a decoder inherits from the container that it was created for.
_DECODER_PARAMETERS = "name width height extradata codec_tag colorspace color_range".split()
_VERIFIED_FRAME_COUNT = 17
# NVDEC conceals corrupt macroblocks. At 1/8 size and with no inverse DCT, FFmpeg still parses every
# one, in 40 % of the time of decoding. `no_padding` makes a frame that ends early an error.
_MPEG4_CHECK_OPTIONS = {
    "lowres": "3",
    "skip_idct": "all",
    "bug": "no_padding",
    "err_detect": "explode+bitstream+buffer+careful+compliant+aggressive",
}


def require_nvdec_library() -> None:
    try:
        ctypes.CDLL("libnvcuvid.so.1")
    except OSError as error:
        raise JoloError(
            "libnvcuvid does not load; a container needs the `video` driver capability"
        ) from error


class NvdecReader:
    """Not thread-safe. Caches decoders: creating one takes longer than decoding an NTU clip."""

    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        self._decoders: dict[tuple[Any, ...], tuple[Any, ExitStack]] = {}  # in LRU order

    def create_hwaccel(self) -> HWAccel | None:
        self.device.activate()
        # With primary_ctx, FFmpeg refuses a context that CuPy or PyTorch has already activated.
        options: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
        return HWAccel("cuda", self.device.index, False, options, is_hw_owned=True)

    def read_frames(self, metadata: VideoMetadata) -> Iterator[Frame]:
        """Raises VideoError for a video that NVDEC cannot decode."""
        with open_video_stream(metadata.path) as stream:
            context = stream.codec_context
            key = tuple(getattr(context, name) for name in _DECODER_PARAMETERS)
            if key not in self._decoders:
                self._decoders[key] = self._open_decoder(metadata.path)
            decoder, resources = self._decoders.pop(key)
            packets = read_packets(metadata.path, stream, metadata.not_coded_indices)
            if context.name == "mpeg4":
                packets = _check_mpeg4_packets(context, packets)
            try:
                for frame in decode_frames(metadata, packets, decoder):
                    yield self._wrap_frame(frame, metadata)
            except GeneratorExit:  # the consumer needs no more frames
                pass
            except BaseException:
                resources.close()  # a failed decoder may be in any state
                raise
            decoder.flush_buffers()
            self._decoders[key] = decoder, resources

    def _open_decoder(self, path: Path) -> tuple[Any, ExitStack]:
        if len(self._decoders) >= _MAX_DECODER_COUNT:
            self._decoders.pop(next(iter(self._decoders)))[1].close()
        resources = ExitStack()  # the container owns the decoder
        stream = resources.enter_context(open_video_stream(path, hwaccel=self.create_hwaccel()))
        return stream.codec_context, resources

    def _wrap_frame(self, frame: Any, metadata: VideoMetadata) -> Frame:
        if (color_space := get_color_space(frame)) is None or not self.is_on_device(frame):
            raise VideoError(f"{metadata.path}: NVDEC does not decode it to 8-bit 4:2:0 frames")
        if (size := (frame.width, frame.height)) != metadata.coded_size:
            raise VideoError(
                f"{metadata.path}: the frame size changes from {metadata.coded_size} to {size}, "
                "which only the CPU decoder rescales"
            )
        luma, chroma_u, *chroma_v = frame.planes
        address_v = chroma_v[0].buffer_ptr if chroma_v else chroma_u.buffer_ptr + 1
        planes = DevicePlanes(
            (luma.buffer_ptr, chroma_u.buffer_ptr, address_v),
            luma.line_size,
            chroma_u.line_size,
            1 if chroma_v else 2,
            frame.width,
            frame.height,
            frame,
        )
        return DeviceFrame(self.device, planes, color_space, metadata.orientation)

    def is_on_device(self, frame: Any) -> bool:
        """PyAV decodes in software if FFmpeg has no hardware decoder for a codec."""
        return frame.format.name == "cuda"


def _check_mpeg4_packets(decoder: Any, packets: Iterator[Any]) -> Iterator[Any]:
    """Yield each packet after the software `decoder` has parsed it without an error."""
    decoder.thread_count, decoder.options = 1, _MPEG4_CHECK_OPTIONS
    for packet in packets:
        decoder.decode(packet)
        yield packet


def verify_frames(path: Path, reader: str, nvdec: NvdecReader) -> str:
    """Compare a video's first frames on NVDEC and on the CPU, and describe their difference.

    Raises NvdecUnusableError if they disagree, and VideoError if either cannot decode the video.
    """
    videos = open_video(path, reader), open_video(path, reader, nvdec=nvdec)
    size, max_mean_error = min(videos[0].size), 0.0
    corner = (np.array([videos[0].size]) - size) // 2
    pairs = zip(videos[0].read_frames(), videos[1].read_frames(), strict=True)
    for expected, actual in islice(pairs, 0, _VERIFIED_FRAME_COUNT, 4):
        pixels = actual.crop_rgb(corner, size)
        pixels = actual.device.download(pixels) if actual.device else pixels
        errors = np.abs(pixels.astype(np.int16) - expected.crop_rgb(corner, size))
        max_mean_error = max(max_mean_error, errors.mean())
        # MPEG-4 allows inverse DCTs to differ, so equality is not expected.
        if max_mean_error > 1.5 or (errors > 16).mean() > 1e-4:
            raise NvdecUnusableError(
                f"its frames of {path} differ from the CPU decoder's by up to {errors.max()} levels"
            )
    return f"within {max_mean_error:.2f} levels of the CPU decoder"
