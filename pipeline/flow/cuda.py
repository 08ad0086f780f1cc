"""Launches the kernels of `tvl1.cu`."""

from functools import cache
from typing import Any

import numpy as np

from pipeline.flow.batch import CropPairBatch
from pipeline.flow.config import PATCH_SIZE, POOLED_PATCH_SIZE, FlowConfig
from pipeline.utils.cuda import THREADS_PER_BLOCK, CudaDevice, read_kernel_source

SOURCE = read_kernel_source(
    __package__, "tvl1.cu", PATCH_SIZE=PATCH_SIZE, POOLED_PATCH_SIZE=POOLED_PATCH_SIZE
)


class CudaSolver:
    """The fused solver on one GPU. Thread-safe. Crops may be host or device arrays."""

    def __init__(self, flow_config: FlowConfig, device: CudaDevice) -> None:
        self._device, self._steps = device, tuple(map(np.float32, flow_config.solver_coefficients))
        self._kernel = device.compile_kernel(SOURCE, "tvl1")
        self._levels = device.upload(np.array(flow_config.levels), np.int32)

    def solve_dense(self, batch: CropPairBatch) -> np.ndarray:
        return self._device.download(self.launch(batch, PATCH_SIZE))

    def solve_pooled(self, batch: CropPairBatch) -> np.ndarray:
        return self._device.download(self.launch(batch, POOLED_PATCH_SIZE))

    def launch(self, batch: CropPairBatch, size: int) -> Any:
        """Start the kernel, and return its (pairs, size, size, xy) output on the device."""
        device = self._device
        device.activate()
        flow = device.allocate((len(batch.pairs), size, size, 2), np.float32)
        if len(flow):
            inputs = (
                device.upload(batch.crops, np.uint8),
                device.upload(batch.centers, np.float32),
                device.upload(batch.pairs, np.int32),
                np.int32(batch.crops.shape[-1]),
                np.float32(batch.scale),
            )
            levels = (self._levels, np.int32(len(self._levels)))
            arguments = (*inputs, *levels, *self._steps, np.int32(size == POOLED_PATCH_SIZE), flow)
            self._kernel((len(flow),), (THREADS_PER_BLOCK,), arguments)
        return flow


@cache
def _compile_resample_kernel(device: CudaDevice) -> Any:
    return device.compile_kernel(SOURCE, "resample_crops")


def resample_on_device(
    device: CudaDevice, planes: Any, centers: np.ndarray, step: float, size: int, pool_size: int = 1
) -> np.ndarray:
    """Resample (channels, crops, height, width) uint8 device planes as `resample_crops` does.

    Returns (crops, size, size, channels) uint8 means of pool_size x pool_size samples.
    """
    channel_count, crop_count, crop_size, _ = planes.shape
    pixels = device.allocate((crop_count, size, size, channel_count), np.uint8)
    if crop_count:
        counts = map(np.int32, (channel_count, crop_count, crop_size, size, pool_size))
        arguments = (planes, device.upload(centers, np.float32), np.float32(step), *counts, pixels)
        block_count = -(-pixels.size // THREADS_PER_BLOCK)
        _compile_resample_kernel(device)((block_count,), (THREADS_PER_BLOCK,), arguments)
    return device.download(pixels)
