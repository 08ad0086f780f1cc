"""Directories of numbered images, read as a video."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pipeline.errors import VideoError
from pipeline.utils.files import IMAGE_SUFFIXES, list_files
from pipeline.utils.limits import MAX_FRAME_COUNT, MAX_FRAME_SIZE, require_within_limit
from pipeline.utils.watchdog import send_heartbeat
from pipeline.video.frame import Frame, RgbFrame, VideoDecoder


@contextmanager
def _open_upright_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            require_within_limit(path, "pixels per side", max(image.size), MAX_FRAME_SIZE)
            ImageOps.exif_transpose(image, in_place=True)
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise VideoError(f"{path}: truncated, corrupt or not an image: {error}") from error


def _load_image(path: Path, size: tuple[int, int], is_depth: bool) -> np.ndarray:
    with _open_upright_image(path) as image:
        if image.size != size:
            raise VideoError(f"{path}: image size is {image.size}, but the first frame has {size}")
        is_16_bit = image.mode.startswith("I")
        if is_depth and not is_16_bit:
            raise VideoError(f"{path}: expected 16-bit depth in millimeters, got mode {image.mode}")
        if is_depth:
            return np.asarray(image).astype(np.uint16)
        if is_16_bit:  # Pillow would clip these to 255
            return np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * 3)
        return np.asarray(image.convert("RGB"))


def open_image_directory(
    directory: Path,
    fps: float,
    depth_frame_class: Callable[[Callable[[], np.ndarray]], Frame] | None = None,
) -> VideoDecoder:
    """Open color images, or 16-bit depth images if `depth_frame_class` is set."""
    paths = list_files(directory, IMAGE_SUFFIXES)
    if not paths:
        raise VideoError(f"{directory}: contains no image files")
    require_within_limit(directory, "frames", len(paths), MAX_FRAME_COUNT)
    with _open_upright_image(paths[0]) as first_image:
        size = first_image.size

    frame_class, is_depth = depth_frame_class or RgbFrame, depth_frame_class is not None

    def read_frames() -> Iterator[Frame]:
        for path in paths:
            send_heartbeat()
            yield frame_class(partial(_load_image, path, size, is_depth))

    return VideoDecoder(directory, size, np.arange(len(paths)) / fps, read_frames)
