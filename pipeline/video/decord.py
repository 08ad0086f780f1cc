"""The decord reader. For worker processes only, because it redirects stderr."""

import os
import re
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from pipeline.errors import VideoError
from pipeline.utils.files import capture_stderr
from pipeline.utils.watchdog import send_heartbeat
from pipeline.video.frame import Frame, RgbFrame, VideoDecoder
from pipeline.video.nvdec import NvdecReader
from pipeline.video.probe import VideoMetadata, probe_video

# decord buffers frames whenever its consumer lags, so the entire clip must fit in memory.
_MAX_VIDEO_PIXELS = 400 * 1920 * 1080
_SUPPORTED_CONTAINERS = ("avi", "mov", "matroska")


@cache
def import_decord() -> Any:
    """Import decord with pip's `nvidia` packages hidden.

    Otherwise it loads all of their libraries globally, and NVBLAS then crashes PyTorch.
    """
    nvidia = sys.modules.get("nvidia")
    sys.modules["nvidia"] = None  # type: ignore[assignment]
    try:
        import decord
    finally:
        del sys.modules["nvidia"]
        if nvidia is not None:
            sys.modules["nvidia"] = nvidia
    return decord


def open_video(path: Path, nvdec: NvdecReader | None = None) -> VideoDecoder:
    metadata, gpu = probe_video(path), nvdec.device.index if nvdec else None
    if reason := _get_unsupported_reason(metadata, gpu):
        raise VideoError(f"{path}: decord {reason}; use --reader av")
    read_frames = partial(_read_frames, metadata, gpu)
    return VideoDecoder(path, metadata.size, metadata.timestamps, read_frames)


def _get_unsupported_reason(metadata: VideoMetadata, gpu: int | None) -> str | None:
    if not metadata.container.startswith(_SUPPORTED_CONTAINERS):
        return f"shifts or duplicates frames in {metadata.container} files"
    if metadata.hidden_frame_count:
        return "duplicates frames in a video that was trimmed by stream copy"
    if len(metadata.timestamps) * metadata.size[0] * metadata.size[1] > _MAX_VIDEO_PIXELS:
        return f"needs gigabytes of memory for a video of more than {_MAX_VIDEO_PIXELS:,} pixels"
    if metadata.not_coded_indices:
        return "counts not-coded packets as frames"
    if metadata.orientation.mirrored:
        return "ignores the reflection in the display matrix"
    if gpu is not None and metadata.orientation.quarter_turns:
        return "ignores the rotation tag on the GPU"
    return None


def _read_frames(metadata: VideoMetadata, gpu: int | None) -> Iterator[Frame]:
    decord, path, frame_count = import_decord(), metadata.path, len(metadata.timestamps)
    device = decord.cpu() if gpu is None else decord.gpu(gpu)
    with capture_stderr() as log:  # decord reports decoding errors only on stderr
        try:
            # fault_tol=0 duplicates frames silently; a tiny fraction rejects the first duplicate.
            reader = decord.VideoReader(
                str(path.absolute()), device, num_threads=1, fault_tol="0.0000001"
            )
            if len(reader) != frame_count:
                raise VideoError(f"{path}: decord counts {len(reader)} of {frame_count} frames")
            for index in range(len(reader)):
                send_heartbeat()
                frame = reader.next()  # indexing and batches return wrong frames from some AVIs
                log_text = os.pread(log.fileno(), 4096, 0).decode(errors="replace")
                if error := re.search(r"^\[\w+ @ \w+\] *(.*)", log_text, re.MULTILINE):
                    raise VideoError(f"{path}: corrupt near frame {index}: {error[1]}")
                if (size := tuple(frame.shape[1::-1])) != metadata.size:
                    message = f"decord's frame size is {size}, expected {metadata.size}"
                    raise VideoError(f"{path}: {message}; use --reader av")
                yield RgbFrame(frame.asnumpy)
        except (decord.DECORDError, decord.DECORDLimitReachedError, RuntimeError) as error:
            cause = str(error).strip().splitlines()[0]
            raise VideoError(f"{path}: decord cannot decode it: {cause}") from error
