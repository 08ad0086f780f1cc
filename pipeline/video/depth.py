"""Depth sequences: directories of 16-bit PNGs, and UTD-MHAD's MATLAB arrays."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from pipeline.errors import VideoError
from pipeline.utils.matlab import read_matlab_array
from pipeline.video.frame import Frame, VideoDecoder, crop_regions
from pipeline.video.images import open_image_directory

_FPS = 30
_MILLIMETERS_PER_LEVEL = 5


class DepthFrame(Frame):
    """Depth in millimeters, 0 where missing. `gray_table` maps depth to gray levels."""

    def __init__(
        self, load: Callable[[], np.ndarray], gray_table: np.ndarray | None = None
    ) -> None:
        self._load, self._gray_table = load, gray_table

    @cached_property
    def _depth(self) -> np.ndarray:
        return self._load()

    def crop_depth(self, corners: np.ndarray, size: int) -> np.ndarray:
        return crop_regions(self._depth, corners, size, 0)

    def _convert_to_gray(self, depth: np.ndarray) -> np.ndarray:
        table = _build_gray_table(self._depth) if self._gray_table is None else self._gray_table
        return table.take(depth)

    def crop_gray(self, corners: np.ndarray, size: int) -> np.ndarray:
        return self._convert_to_gray(self.crop_depth(corners, size))

    def to_rgb_array(self) -> np.ndarray:
        return np.dstack([self._convert_to_gray(self._depth)] * 3)


def _build_gray_table(depth: np.ndarray) -> np.ndarray:
    """Return a lookup table: the masked body's median is 128, nearer is brighter, missing is 0."""
    valid = depth[depth > 0]
    body_depth = np.median(valid) if valid.size else 0
    table = (128 + (body_depth - np.arange(1 << 16)) / _MILLIMETERS_PER_LEVEL).clip(0, 255)
    table[0] = 0
    return table.round().astype(np.uint8)


def open_depth(path: Path) -> VideoDecoder:
    if path.is_dir():
        return open_image_directory(path, _FPS, DepthFrame)
    depth = read_matlab_array(path, "d_depth")  # (height, width, frames)
    if depth.ndim != 3 or not depth.size:
        raise VideoError(f"{path}: d_depth is {depth.shape}, expected (height, width, frames)")
    depth = depth.astype(np.uint16, copy=False)
    # One table per clip keeps the brightness constant between frames.
    gray_table = _build_gray_table(depth[::4, ::4, ::4])

    def read_frames() -> Iterator[Frame]:
        for frame in depth.transpose(2, 0, 1):
            yield DepthFrame(partial(np.asarray, frame), gray_table)

    height, width, frame_count = depth.shape
    return VideoDecoder(path, (width, height), np.arange(frame_count) / _FPS, read_frames)
