"""Flow solver construction for each backend and device."""

from functools import partial

import numpy as np

from pipeline.flow import cpu, cuda, opencv
from pipeline.flow.batch import CropPairBatch, FlowSolver, HostSolver, pool_patches
from pipeline.flow.config import PATCH_SIZE, FlowConfig
from pipeline.flow.devices import select_devices
from pipeline.utils.cuda import CudaDevice


def build_solver(backend: str, flow_config: FlowConfig, gpu: int | None) -> FlowSolver:
    if backend == "opencv":
        return HostSolver(partial(_solve_with_opencv, gpu=gpu))
    if gpu is None:
        return HostSolver(partial(cpu.solve_patches, flow_config=flow_config))
    return cuda.CudaSolver(flow_config, CudaDevice(gpu))


def _solve_with_opencv(
    patches: np.ndarray, pairs: np.ndarray, size: int, gpu: int | None
) -> np.ndarray:
    flow = opencv.solve_patches(patches, pairs, gpu)
    return flow if size == PATCH_SIZE else pool_patches(flow)


def batch_patch_pairs(first: np.ndarray, second: np.ndarray) -> CropPairBatch:
    """Build a batch that pairs two stacks of 32x32 patches, without rescaling."""
    pair_count = len(first)
    centers = np.full((2 * pair_count, 2), (PATCH_SIZE - 1) / 2, np.float32)
    pairs = np.arange(2 * pair_count, dtype=np.int32).reshape(2, pair_count).T
    return CropPairBatch(np.concatenate([first, second]), centers, pairs, 1.0)


def patch_flow(first: np.ndarray, second: np.ndarray, device: str = "cpu") -> np.ndarray:
    """Compute the TV-L1 flow u such that second(x + u) = first(x).

    Takes two (N, 32, 32) uint8 stacks and returns (N, 32, 32, 2) float32 pixels, x first.
    """
    first, second = np.asarray(first), np.asarray(second)
    if first.shape[1:] != (PATCH_SIZE, PATCH_SIZE) or first.shape != second.shape:
        raise ValueError(f"expected two (N, 32, 32) arrays, got {first.shape} and {second.shape}")
    if first.dtype != np.uint8 or second.dtype != np.uint8:
        raise ValueError(f"expected uint8 patches, got {first.dtype} and {second.dtype}")
    gpu = 0 if select_devices(device).gpu_count else None
    solver = build_solver("fused", FlowConfig(), gpu)
    flow = np.empty((*first.shape, 2), np.float32)
    chunk_size = 512 if gpu is None else 65536
    for start in range(0, len(first), chunk_size):
        chunk = slice(start, start + chunk_size)
        flow[chunk] = solver.solve_dense(batch_patch_pairs(first[chunk], second[chunk]))
    return flow
