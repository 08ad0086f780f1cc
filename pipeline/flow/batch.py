"""The flow solver interface, its input batch, and resampling and pooling on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pipeline.flow.config import PATCH_SIZE, POOLED_PATCH_SIZE
from pipeline.flow.resample import resample_crops
from pipeline.utils.jit import jit_fast
from pipeline.utils.watchdog import send_heartbeat

_PAIRS_PER_HEARTBEAT = 64  # OpenCV takes 5 s for this many


@dataclass(frozen=True)
class CropPairBatch:
    """Crops around joints, and the pairs of crops to compute flow between."""

    crops: np.ndarray  # (crops, size, size) uint8 gray
    centers: np.ndarray  # (crops, xy) float32: the joint's position in its crop
    pairs: np.ndarray  # (pairs, 2) int32 crop indices
    scale: float  # crop pixels per patch pixel


class FlowSolver(Protocol):
    def solve_dense(self, batch: CropPairBatch) -> np.ndarray:
        """Resample and solve. Returns (pairs, 32, 32, xy) float32."""

    def solve_pooled(self, batch: CropPairBatch) -> np.ndarray:
        """Resample, solve and pool. Returns (pairs, 8, 8, xy) float32."""


@jit_fast
def pool_patches(patches: np.ndarray) -> np.ndarray:
    """Average-pool (patches, 32, 32, channels) float32 to (patches, 8, 8, channels)."""
    patch_count, channel_count = len(patches), patches.shape[3]
    pool_size, row_count = PATCH_SIZE // POOLED_PATCH_SIZE, patch_count * POOLED_PATCH_SIZE
    rows = patches.reshape(row_count, pool_size, PATCH_SIZE * channel_count)
    pooled = np.empty((row_count, POOLED_PATCH_SIZE, channel_count), np.float32)
    row_sum = np.empty(PATCH_SIZE * channel_count, np.float32)
    for row in range(len(rows)):
        for x in range(len(row_sum)):
            row_sum[x] = rows[row, 0, x] + rows[row, 1, x] + rows[row, 2, x] + rows[row, 3, x]
        for column in range(POOLED_PATCH_SIZE):
            for channel in range(channel_count):
                total = np.float32(0)
                for x in range(pool_size):
                    total += row_sum[np.uintp((column * pool_size + x) * channel_count + channel)]
                pooled[row, column, channel] = total / np.float32(pool_size * pool_size)
    return pooled.reshape(patch_count, POOLED_PATCH_SIZE, POOLED_PATCH_SIZE, channel_count)


@dataclass(frozen=True)
class HostSolver:
    """A solver that resamples patches on the CPU."""

    solve_patches: Callable[[np.ndarray, np.ndarray, int], np.ndarray]  # patches, pairs, size

    def solve_dense(self, batch: CropPairBatch) -> np.ndarray:
        return self._solve(batch, PATCH_SIZE)

    def solve_pooled(self, batch: CropPairBatch) -> np.ndarray:
        return self._solve(batch, POOLED_PATCH_SIZE)

    def _solve(self, batch: CropPairBatch, size: int) -> np.ndarray:
        patches = resample_crops(batch.crops, batch.centers, batch.scale, PATCH_SIZE)
        flow = np.empty((len(batch.pairs), size, size, 2), np.float32)
        for start in range(0, len(flow), _PAIRS_PER_HEARTBEAT):
            send_heartbeat()
            chunk = slice(start, start + _PAIRS_PER_HEARTBEAT)
            flow[chunk] = self.solve_patches(patches, batch.pairs[chunk], size)
        return flow
