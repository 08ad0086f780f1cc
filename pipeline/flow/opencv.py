"""The reference backend: OpenCV's TV-L1 with its default settings, one patch per call."""

from typing import Any

import numpy as np

from pipeline.errors import JoloError


def _import_cv2() -> Any:
    try:
        import cv2
    except ImportError as error:
        raise JoloError(
            f"OpenCV does not load ({error}); on Debian or Ubuntu install libgl1 and libglib2.0-0"
        ) from error
    return cv2


def get_gpu_count() -> int:
    """Return the number of GPUs that OpenCV's TV-L1 can use. Raises JoloError if there is none."""
    cv2 = _import_cv2()
    if not hasattr(cv2, "cuda_OpticalFlowDual_TVL1") or cv2.cuda.getCudaEnabledDeviceCount() < 1:
        raise JoloError("OpenCV was built without CUDA, or finds no GPU")
    return int(cv2.cuda.getCudaEnabledDeviceCount())


def solve_patches(patches: np.ndarray, indices: np.ndarray, gpu: int | None) -> np.ndarray:
    """Return (pairs, 32, 32, xy) flow for (pairs, 2) `indices` into `patches` in [0, 255]."""
    cv2 = _import_cv2()
    flow = np.empty((len(indices), *patches.shape[1:], 2), np.float32)
    pairs = patches[indices] / np.float32(255)  # OpenCV expects floats from 0 to 1
    if gpu is not None:
        cv2.cuda.setDevice(gpu)
        solver = cv2.cuda_OpticalFlowDual_TVL1.create()
        for index, pair in enumerate(pairs):
            flow[index] = solver.calc(*map(cv2.cuda_GpuMat, pair), None).download()
        return flow
    if not hasattr(cv2, "optflow"):
        raise JoloError("this OpenCV has no TV-L1; replace it with opencv-contrib-python")
    cv2.setNumThreads(1)
    solver = cv2.optflow.DualTVL1OpticalFlow_create()
    for index, pair in enumerate(pairs):
        flow[index] = solver.calc(*pair, None)
    return flow
