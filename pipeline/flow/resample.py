"""Antialiased resampling, for patches and for the levels of the flow pyramid."""

import numpy as np

from pipeline.utils.jit import jit_fast


@jit_fast
def _resample_and_transpose(
    source: np.ndarray, center: float, step: float, output: np.ndarray, line: np.ndarray
) -> None:
    """Resample the rows of `source` into the columns of `output`. Rows are blended as vectors."""
    height, width = source.shape
    sample_count = output.shape[1]
    radius = max(step, 1.0)
    for index in range(sample_count):
        position = center + (index - (sample_count - 1) / 2) * step
        for x in range(width):
            line[x] = 0
        weight_sum = np.float32(0)
        for tap in range(int(np.floor(position - radius)) + 1, int(np.ceil(position + radius))):
            weight = np.float32(radius - abs(tap - position))
            row = np.uintp(min(max(tap, 0), height - 1))
            weight_sum += weight
            for x in range(width):
                line[x] += weight * np.float32(source[row, x])
        scale = np.float32(1) / weight_sum
        for x in range(width):
            output[x, index] = line[x] * scale


def compute_resize_weights(source_size: int, size: int) -> np.ndarray:
    """Return the (source_size, size) matrix that resizes one axis as `resample_image` does."""
    identity = np.eye(source_size, dtype=np.float32)
    weights, line = np.empty((source_size, size), np.float32), np.empty(source_size, np.float32)
    _resample_and_transpose(identity, (source_size - 1) / 2, source_size / size, weights, line)
    return weights


@jit_fast
def resample_image(
    source: np.ndarray, x: float, y: float, step: float, output: np.ndarray, scratch: np.ndarray
) -> None:
    """Fill the square `output` with samples `step` pixels apart, centered on (x, y) of `source`.

    Uses a triangle filter, bilinear when upsampling and of radius `step` when downsampling, and
    edge padding. `scratch` needs at least source width x (output size + 1) float32 values.
    """
    width, size = source.shape[1], output.shape[0]
    transposed = scratch[: width * size].reshape(width, size)
    line = scratch[width * size :]
    _resample_and_transpose(source, y, step, transposed, line)
    _resample_and_transpose(transposed, x, step, output, line)


@jit_fast
def resample_crops(crops: np.ndarray, centers: np.ndarray, step: float, size: int) -> np.ndarray:
    """Resample (crops, height, width) pixels around (crops, xy) `centers` to size x size."""
    patches = np.empty((len(crops), size, size), np.float32)
    scratch = np.empty(max(crops.shape[2], size) * (size + 1), np.float32)
    for index in range(len(crops)):
        x, y = np.float64(centers[index, 0]), np.float64(centers[index, 1])
        resample_image(crops[index], x, y, step, patches[index], scratch)
    return patches
