"""Decoded frames. Color conversion is applied to the requested crops, not the full frame."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.utils.cuda import CudaDevice
from pipeline.utils.jit import jit_fast

BT601, BT709 = (0.299, 0.114), (0.2126, 0.0722)  # the coefficients of red and blue in luma
RGB_TO_GRAY = np.array([[BT601[0], 1 - sum(BT601), BT601[1], 0]], np.float32)


class Frame(ABC):
    """`corners` are (crops, xy) integer top-left pixels in the upright, edge-padded frame."""

    device: CudaDevice | None = None  # where its crops are allocated; None: host memory

    @abstractmethod
    def to_rgb_array(self) -> np.ndarray:
        """Return the full frame as (height, width, rgb) uint8."""

    def crop_rgb(self, corners: np.ndarray, size: int) -> np.ndarray:
        """Return (rgb, crops, size, size) uint8."""
        planes = self.to_rgb_array().transpose(2, 0, 1)
        return np.stack([crop_regions(plane, corners, size, 0) for plane in planes])

    def crop_gray(self, corners: np.ndarray, size: int) -> np.ndarray:
        """Return full-range BT.601 luma as (crops, size, size) uint8."""
        return _transform_colors(self.crop_rgb(corners, size), RGB_TO_GRAY)[0]


@dataclass(frozen=True)
class VideoDecoder:
    """A video file, image directory or depth sequence, decoded sequentially."""

    path: Path
    size: tuple[int, int]  # (width, height), upright
    timestamps: np.ndarray  # of each frame, in seconds from the first
    read_frames: Callable[[], Iterator[Frame]]  # len(timestamps) frames, or raises VideoError


class RgbFrame(Frame):
    """A frame that is loaded or converted lazily, on first access."""

    def __init__(self, load: Callable[[], np.ndarray]) -> None:
        self._load = load

    @cached_property
    def _image(self) -> np.ndarray:
        return self._load()

    def to_rgb_array(self) -> np.ndarray:
        return self._image


class Orientation(NamedTuple):
    """The transform from a decoded to an upright frame: a horizontal flip, then a rotation."""

    quarter_turns: int = 0  # counterclockwise
    mirrored: bool = False

    def transform_image(self, image: np.ndarray) -> np.ndarray:
        image = image[:, ::-1] if self.mirrored else image
        return np.rot90(image, self.quarter_turns) if self.quarter_turns else image

    def transform_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Convert a decoded size to the upright size, or the reverse."""
        return size[::-1] if self.quarter_turns % 2 else size


class ColorSpace(NamedTuple):
    luma_coefficients: tuple[float, float]  # of red and blue
    full_range: bool

    @property
    def is_bt601(self) -> bool:
        return self.luma_coefficients == BT601

    @property
    def black_level(self) -> int:
        return 0 if self.full_range else 16

    def compute_rgb_matrix(self) -> np.ndarray:
        """Return the (rgb, 4) affine transform from YUV."""
        red, blue = self.luma_coefficients
        green = 1 - red - blue
        luma, chroma = (1, 1) if self.full_range else (255 / 219, 255 / 224)
        v_gain, u_gain = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma
        gains = [(0, v_gain), (-u_gain * blue / green, -v_gain * red / green), (u_gain, 0)]
        rows = [(luma, u, v, -luma * self.black_level - 128 * (u + v)) for u, v in gains]
        return np.array(rows, np.float32)


class YuvPlanes(NamedTuple):
    """Upright 8-bit 4:2:0 planes in host memory."""

    planes: tuple[np.ndarray, np.ndarray, np.ndarray]
    color_space: ColorSpace

    def crop_rgb(self, corners: np.ndarray, size: int) -> np.ndarray:
        planes = zip(self.planes, (0, 1, 1), strict=True)
        crops = np.stack([crop_regions(plane, corners, size, shift) for plane, shift in planes])
        return _transform_colors(crops, self.color_space.compute_rgb_matrix())

    def crop_luma(self, corners: np.ndarray, size: int) -> np.ndarray:
        """Return (crops, size, size) uint8 luma, expanded to the full range."""
        luma = crop_regions(self.planes[0], corners, size, 0)
        if not self.color_space.full_range:
            _expand_range(luma)
        return luma


@jit_fast
def crop_regions(plane: np.ndarray, corners: np.ndarray, size: int, shift: int) -> np.ndarray:
    """Copy size x size crops from `plane`. `shift` is 1 for a half-resolution plane, else 0."""
    height, width = plane.shape
    crops = np.empty((len(corners), size, size), plane.dtype)
    columns = np.empty(size, np.uintp)
    for index in range(len(corners)):
        left, top = corners[index]
        if not shift and 0 <= left <= width - size and 0 <= top <= height - size:
            for y in range(size):
                for x in range(size):
                    crops[index, y, x] = plane[np.uintp(top + y), np.uintp(left + x)]
            continue
        for x in range(size):
            columns[x] = min(max((left + x) >> shift, 0), width - 1)
        for y in range(size):
            row = plane[min(max((top + y) >> shift, 0), height - 1)]
            for x in range(size):
                crops[index, y, x] = row[columns[x]]
    return crops


@jit_fast
def _round_to_uint8(value: np.float32) -> np.uint8:
    return np.uint8(np.int32(min(max(value + np.float32(0.5), np.float32(0)), np.float32(255))))


@jit_fast
def _expand_range(crops: np.ndarray) -> None:
    luma = crops.reshape(-1)
    for i in range(len(luma)):
        luma[i] = _round_to_uint8((np.float32(luma[i]) - np.float32(16)) * np.float32(255 / 219))


@jit_fast
def _transform_colors(crops: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply an (out_channels, 4) affine `matrix` to (3, ...) crops, giving (out_channels, ...)."""
    channels = crops.reshape(3, crops.size // 3)
    output = np.empty((len(matrix), channels.shape[1]), np.uint8)
    for row in range(len(matrix)):
        first, second, third, offset = matrix[row]
        for i in range(channels.shape[1]):
            value = first * np.float32(channels[0, i]) + second * np.float32(channels[1, i])
            output[row, i] = _round_to_uint8(value + third * np.float32(channels[2, i]) + offset)
    return output.reshape(len(matrix), crops.shape[1], crops.shape[2], crops.shape[3])
