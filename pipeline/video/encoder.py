"""H.264 encoding."""

from collections.abc import Iterable
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np

from pipeline.errors import JoloError
from pipeline.utils.files import create_atomic_path

_CONTAINERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}
_TICKS_PER_SECOND = 90_000


def get_container_format(path: Path) -> str:
    """Return FFmpeg's container format for the suffix of `path`."""
    if path.is_dir():
        raise JoloError(f"{path}: is a directory; expected the path of a video to write")
    if path.suffix.lower() not in _CONTAINERS:
        raise JoloError(f"{path}: expected one of the suffixes {', '.join(_CONTAINERS)}")
    return _CONTAINERS[path.suffix.lower()]


def write_video(path: Path, images: Iterable[np.ndarray], timestamps: np.ndarray) -> None:
    """Encode (height, width, rgb) `images` one at a time, at `timestamps` in seconds."""
    duration = timestamps[-1] - timestamps[0]
    fps = (len(timestamps) - 1) / duration if duration > 0 else 30
    write_timed_frames(path, zip(timestamps - timestamps[0], images, strict=True), fps)


def write_timed_frames(path: Path, frames: Iterable[tuple[float, np.ndarray]], fps: float) -> None:
    """Encode (seconds, image) pairs. Nothing is written if there are none."""
    container, frames = get_container_format(path), iter(frames)
    if (first_frame := next(frames, None)) is None:
        return
    with create_atomic_path(path) as temporary, av.open(str(temporary), "w", container) as file:
        options = {"preset": "veryfast", "crf": "18"}
        stream: Any = file.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        stream.codec_context.time_base = Fraction(1, _TICKS_PER_SECOND)
        tick = -1
        for timestamp, image in chain([first_frame], frames):
            height, width = (size - size % 2 for size in image.shape[:2])  # 4:2:0 needs even sizes
            if tick < 0:
                stream.codec_context.width, stream.codec_context.height = width, height
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image[:height, :width]))
            frame.pts = tick = max(round(timestamp * _TICKS_PER_SECOND), tick + 1)
            frame.time_base = stream.codec_context.time_base
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
