"""Frames in GPU memory, and the launch of `crop.cu`."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from pipeline.utils.cuda import THREADS_PER_BLOCK, CudaDevice, read_kernel_source
from pipeline.video.frame import RGB_TO_GRAY, ColorSpace, Frame, Orientation

SOURCE = read_kernel_source(__package__, "crop.cu")


@dataclass(frozen=True)
class DevicePlanes:
    """8-bit 4:2:0 planes as decoded. The fields are the first arguments of `crop_regions`."""

    addresses: tuple[int, int, int]  # of Y, U and V
    luma_pitch: int
    chroma_pitch: int
    chroma_step: int  # bytes between chroma samples
    width: int
    height: int
    owner: Any  # keeps the memory allocated


@cache
def _compile_kernel(device: CudaDevice) -> Any:
    return device.compile_kernel(SOURCE, "crop_regions")


@cache
def _upload_matrix(device: CudaDevice, color_space: ColorSpace, gray: bool) -> Any:
    matrix = color_space.compute_rgb_matrix()
    if gray and color_space.is_bt601:  # the luma plane is the gray image, so chroma is ignored
        matrix[:] = (matrix[0, 0], 0, 0, -matrix[0, 0] * color_space.black_level)
    return device.upload(np.concatenate([matrix, RGB_TO_GRAY]), np.float32)


class DeviceFrame(Frame):
    """A frame whose crops are arrays on `device`."""

    device: CudaDevice

    def __init__(
        self,
        device: CudaDevice,
        planes: DevicePlanes,
        color_space: ColorSpace,
        orientation: Orientation,
    ) -> None:
        self.device, self._planes = device, planes
        self._color_space, self._orientation = color_space, orientation

    def to_rgb_array(self) -> np.ndarray:
        width, height = self._orientation.transform_size((self._planes.width, self._planes.height))
        square = self.device.download(self.crop_rgb(np.zeros((1, 2), int), max(height, width)))
        return square[:, 0, :height, :width].transpose(1, 2, 0)

    def crop_rgb(self, corners: np.ndarray, size: int) -> Any:
        return self._crop(corners, size, gray=False)

    def crop_gray(self, corners: np.ndarray, size: int) -> Any:
        return self._crop(corners, size, gray=True)

    def _crop(self, corners: np.ndarray, size: int, gray: bool) -> Any:
        device, planes, shape = self.device, self._planes, (len(corners), size, size)
        crops = device.allocate(shape if gray else (3, *shape), np.uint8)
        if len(corners):
            pitches = (planes.luma_pitch, planes.chroma_pitch, planes.chroma_step)
            arguments = (
                *map(np.uint64, planes.addresses),
                *map(np.int32, (*pitches, planes.width, planes.height, *self._orientation)),
                device.upload(corners, np.int32),
                np.int32(len(corners)),
                np.int32(size),
                _upload_matrix(device, self._color_space, gray),
                np.int32(gray),
                crops,
            )
            block_count = -(-len(corners) * size * size // THREADS_PER_BLOCK)
            _compile_kernel(device)((block_count,), (THREADS_PER_BLOCK,), arguments)
        return crops
