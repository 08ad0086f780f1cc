"""Self-tests of this machine's decoders, GPUs and flow solvers."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from pipeline.errors import JoloError, NvdecUnusableError
from pipeline.flow import opencv
from pipeline.flow.batch import CropPairBatch, FlowSolver
from pipeline.flow.config import FlowConfig
from pipeline.flow.devices import select_devices
from pipeline.flow.solvers import build_solver
from pipeline.utils.cuda import CudaDevice
from pipeline.utils.process_pool import WorkerPool, count_usable_cores
from pipeline.video.decoders import open_video

KERNEL_TOLERANCE = 0.02  # pixels, averaged over many patches


class SelfTestError(JoloError):
    """A component is available but returns incorrect results."""


def create_test_batch(pair_count: int, step: float = 1.3, seed: int = 0) -> CropPairBatch:
    """Create pairs of sinusoidal textures, rotated and translated by up to a few pixels."""
    rng, size = np.random.default_rng(seed), int(33 * step + 3)
    grid = (np.arange(size) + 1j * np.arange(size)[:, None] - size * (0.5 + 0.5j)) / step
    rotation, shift_x, shift_y = rng.uniform(-1, 1, (3, pair_count, 1, 1))
    grids = [grid * np.exp(0.1j * rotation) + 2 * (shift_x + 1j * shift_y), grid]
    wave_vectors = rng.normal(0, 0.3, (6, pair_count, 1, 1, 2)) @ np.array([1, 1j])
    phases = [(wave_vectors * points).real + 40 * abs(wave_vectors) for points in grids]
    images = np.concatenate([128 + 20 * np.cos(phase).sum(axis=0) for phase in phases])
    centers = size / 2 + rng.uniform(-1, 0, (2 * pair_count, 2))
    pair_indices = np.arange(2 * pair_count, dtype=np.int32).reshape(2, pair_count).T
    return CropPairBatch(images.astype(np.uint8), centers.astype("f4"), pair_indices, step)


def compute_error_against_cpu(solver: FlowSolver, batch: CropPairBatch) -> float:
    """Return the mean endpoint error of `solver`'s pooled flow against the CPU solver's."""
    expected = build_solver("fused", FlowConfig(), None).solve_pooled(batch)
    return float(np.linalg.norm(solver.solve_pooled(batch) - expected, axis=-1).mean())


def _check_kernel() -> str:
    gpus = range(select_devices("cuda").gpu_count)
    solvers = [build_solver("fused", FlowConfig(), gpu) for gpu in gpus]
    batch = create_test_batch(512)
    max_error = max(compute_error_against_cpu(solver, batch) for solver in solvers)
    if not max_error <= KERNEL_TOLERANCE:
        raise SelfTestError(f"differs from the CPU solver by {max_error:.3f} px")
    return f"within {max_error:.4f} px of the CPU solver on {len(solvers)} GPU(s)"


def _check_decoder(reader: str, on_gpu: bool) -> str:
    """Encode and decode a ramp of gray levels, and compare the result with the input."""
    from pipeline.video.encoder import write_video  # the kernel check must not need PyAV

    if on_gpu:
        select_devices("cuda")
    levels = np.arange(0, 256, 17)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "ramp.mp4")
        write_video(path, (np.full((256, 256, 3), level, "u1") for level in levels), levels / 510)
        if on_gpu:
            return _verify_nvdec(path, reader)
        frames = open_video(path, reader).read_frames()
        decoded_levels = [frame.crop_gray(np.array([[99, 99]]), 8).mean() for frame in frames]
    if np.abs(decoded_levels - levels).max() > 3:
        raise SelfTestError("the decoded gray levels differ from the encoded ones")
    return "decodes the expected frames and gray levels"


def _verify_nvdec(path: Path, reader: str) -> str:
    from pipeline.video.nvdec import NvdecReader, require_nvdec_library, verify_frames

    require_nvdec_library()
    try:
        return verify_frames(path, reader, NvdecReader(CudaDevice(0)))
    except NvdecUnusableError as error:
        raise SelfTestError(error) from error


CHECKS: dict[str, Callable[[], str]] = {
    "cores": lambda: str(count_usable_cores()),
    "PyAV": lambda: _check_decoder("av", on_gpu=False),
    "decord": lambda: _check_decoder("decord", on_gpu=False),
    "GPU": lambda: select_devices("cuda").description,
    "CUDA flow kernel": _check_kernel,
    "NVDEC through PyAV": lambda: _check_decoder("av", on_gpu=True),
    "NVDEC through decord": lambda: _check_decoder("decord", on_gpu=True),
    "OpenCV CUDA": lambda: f"{opencv.get_gpu_count()} GPU(s)",
}


def _run_check(name: str) -> str:
    return CHECKS[name]()


def run_environment_checks() -> Iterator[tuple[str, str | JoloError]]:
    """Yield each check's name with its result or error. A crash affects only that check."""
    with WorkerPool(_run_check, 1) as pool:
        for name in CHECKS:
            yield from (result for completed in pool.map_unordered([name]) for result in completed)
