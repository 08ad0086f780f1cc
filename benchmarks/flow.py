"""The CPU solver beside OpenCV's TV-L1, on one core: speed and error."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import map_coordinates

from benchmarks.common import (
    THROW_CLIP,
    BenchmarkContext,
    get_clip_files,
    measure_median_seconds,
    measure_seconds,
    print_result,
)
from pipeline import patch_flow
from pipeline.flow.config import FlowConfig
from pipeline.flow.solvers import batch_patch_pairs, build_solver
from pipeline.poses.formats.reader import read_poses
from pipeline.video.decoders import open_video

FlowCase = tuple[np.ndarray, np.ndarray, np.ndarray]  # first, second and the true flow


def load_joint_crops(data: Path, size: int) -> np.ndarray:
    """Gray crops at the main person's joints in every second frame: (frames, 14, size, size)."""
    path, poses = get_clip_files(data, THROW_CLIP)
    video = open_video(path)
    joints = np.nan_to_num(
        read_poses(poses).rescale_to_frame(video.size).positions[:, 0, :14], nan=500
    )
    corners = (joints - size / 2).round().astype(np.int64)
    return np.array(
        [frame.crop_gray(corners[i], size) for i, frame in enumerate(video.read_frames())]
    )[::2]


def load_rubberwhale_tiles(data: Path) -> FlowCase:
    directory = data / "rubberwhale"
    frames = [
        np.asarray(Image.open(directory / f"RubberWhale{i}.png").convert("L")) for i in (1, 2)
    ]
    flow = np.fromfile(directory / "RubberWhale.flo", "<f4", offset=12).reshape(*frames[0].shape, 2)
    flow[np.abs(flow) > 1e6] = np.nan  # unknown
    corners = [
        (y, x) for y in range(0, len(flow) - 31, 32) for x in range(0, flow.shape[1] - 31, 32)
    ]
    first, second, truth = (
        np.array([a[y : y + 32, x : x + 32] for y, x in corners]) for a in (*frames, flow)
    )
    return first, second, truth


def create_affine_warps(data: Path, count: int = 200) -> FlowCase:
    """Patches at real joints, rotated, scaled and shifted by up to 6 px."""
    rng = np.random.default_rng(2021)
    crops = rng.choice(load_joint_crops(data, 64).reshape(-1, 64, 64), count, replace=False)
    grid = np.arange(32) + 1j * np.arange(32)[:, None] - (15.5 + 15.5j)
    draws = rng.uniform(-1, 1, (4, count, 1, 1))
    shifts = 6 * np.abs(draws[2]) ** 0.5 * np.exp(1j * np.pi * draws[3])
    warped = grid * (1 + 0.06 * draws[0]) * np.exp(0.12j * draws[1]) + shifts
    first = [
        map_coordinates(crop.astype(float), [positions.imag + 31.5, positions.real + 31.5])
        for crop, positions in zip(crops, warped, strict=True)
    ]
    truth = np.stack([(warped - grid).real, (warped - grid).imag], axis=-1)
    return np.clip(first, 0, 255).round().astype(np.uint8), crops[:, 16:48, 16:48], truth


def compute_mean_error(
    backend: str, first: np.ndarray, second: np.ndarray, truth: np.ndarray
) -> float:
    flow = build_solver(backend, FlowConfig(), None).solve_dense(batch_patch_pairs(first, second))
    return float(np.nanmean(np.linalg.norm(flow - truth, axis=-1)))


def run_benchmark(context: BenchmarkContext) -> None:
    crops = load_joint_crops(context.data, 32)
    first, second = crops[:-1].reshape(-1, 32, 32), crops[1:].reshape(-1, 32, 32)
    opencv, sample = (
        build_solver("opencv", FlowConfig(), None),
        batch_patch_pairs(first[::3], second[::3]),
    )
    peer_result = len(sample.pairs) / measure_seconds(lambda: opencv.solve_dense(sample))
    result = len(first) / measure_median_seconds(lambda: patch_flow(first, second))[0]
    print_result(
        "pairs/s at real joints",
        f"{result:,.0f} against {peer_result:.1f}: {result / peer_result:,.0f}x",
        "400x",
    )
    for name, create_case in (
        ("RubberWhale tiles", load_rubberwhale_tiles),
        ("affine warps", create_affine_warps),
    ):
        case = create_case(context.data)
        result, peer_result = (
            compute_mean_error(backend, *case) for backend in ("fused", "opencv")
        )
        print_result(
            f"mean error on {name}, px",
            f"{result:.3f} against {peer_result:.3f}: {result / peer_result:.2f}x",
            "1.05x",
        )
