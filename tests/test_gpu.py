"""Checks that need a real GPU."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from pipeline import Shards, patch_flow
from pipeline.diagnostics.environment_check import (
    KERNEL_TOLERANCE,
    compute_error_against_cpu,
    create_test_batch,
)
from pipeline.errors import VideoError
from pipeline.flow.config import FlowConfig
from pipeline.flow.devices import select_devices
from pipeline.flow.solvers import build_solver
from pipeline.utils.cuda import CudaDevice
from pipeline.video.decoders import open_video
from pipeline.video.nvdec import NvdecReader
from tests.helpers import (
    compute_texture,
    convert_to_rgb,
    corrupt_packet,
    create_grid,
    create_standing_poses,
    encode_video,
    read_failures,
    run_jolo,
    save_poses,
)
from tests.pipeline.video.test_streams import add_display_matrix
from tests.reference import generate_images

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def gpu():
    if not select_devices("cuda" if os.environ.get("JOLO_REQUIRE_GPU") else "auto").gpu_count:
        pytest.skip("no GPU")


@pytest.fixture(scope="module")
def image_dataset(tmp_path_factory):
    """A dataset of image directories, which needs no decoder."""
    root = tmp_path_factory.mktemp("images")
    for clip in range(12):
        directory = root / f"class{clip % 2}" / str(clip)
        save_poses(directory.with_suffix(".npz"), create_standing_poses(10))
        directory.mkdir()
        for frame in range(10):
            rotated = (create_grid(160, 128) - (80 + 64j)) * np.exp(0.01j * frame * (-1) ** clip)
            Image.fromarray(convert_to_rgb(compute_texture(rotated, clip))).save(
                directory / f"{frame}.png"
            )
    return root


@pytest.mark.parametrize("step", [0.6, 1.0, 2.7])
def test_the_kernel_agrees_with_the_cpu(step):
    solver = build_solver("fused", FlowConfig(), 0)
    assert compute_error_against_cpu(solver, create_test_batch(4096, step)) < KERNEL_TOLERANCE


def test_identical_patches_give_exactly_zero():
    noise = np.random.default_rng(0).integers(0, 256, (64, 32, 32), np.uint8)
    assert not patch_flow(noise, noise, device="cuda").any()


def test_threads_share_a_solver():
    solver = build_solver("fused", FlowConfig(), 0)
    batches = [create_test_batch(300, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(solver.solve_pooled, batches))
    assert all(map(np.array_equal, results, map(solver.solve_pooled, batches)))


def test_extraction_and_training_run_on_the_gpu(image_dataset, quick_recipe, tmp_path):
    for device in ("cpu", "cuda"):
        run_jolo(
            "extract",
            "--root",
            image_dataset,
            "--out",
            tmp_path / device,
            "--device",
            device,
            "--modality",
            "jfp",
        )
    cpu, cuda = Shards(tmp_path / "cpu"), Shards(tmp_path / "cuda")
    assert cuda.ids_with("jfp") == cpu.ids
    for clip in cpu.ids:
        assert np.abs(cpu.read(clip, "jfp") - cuda.read(clip, "jfp")).mean() < KERNEL_TOLERANCE
    options = ["--recipe", quick_recipe, "--device", "cuda"]
    trained = run_jolo("train", "--data", cuda.directory, "--out", tmp_path / "run", *options)
    assert "on cuda" in trained.output and (tmp_path / "run/report.html").exists()


def write_color_video(path, seed=0, **encoding):
    return encode_video(path, generate_images(320, 240, seed), **encoding)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("a.avi", {"codec": "mpeg4"}),
        ("b.avi", {}),
        ("c.mp4", {"rotation": 90}),
        ("d.mp4", {"bt709": 1}),
        ("e.mp4", {"codec": "libx265"}),
        ("f.webm", {"codec": "libvpx-vp9"}),
    ],
)
def test_nvdec_gives_the_cpus_frames_with_a_reused_decoder(tmp_path, name, encoding):
    nvdec, corners = NvdecReader(CudaDevice(0)), np.array([[-3, 5], [200, 220]])
    for seed in range(2):
        path = write_color_video(tmp_path / f"{seed}{name}", seed, **encoding)
        frames = (open_video(path, nvdec=reader).read_frames() for reader in (None, nvdec))
        for expected, actual in zip(*frames, strict=True):
            for crop in ("crop_gray", "crop_rgb"):
                levels = getattr(actual, crop)(corners, 34).get().astype(int)
                assert np.abs(levels - getattr(expected, crop)(corners, 34)).mean() < 1


@pytest.mark.parametrize("matrix", [(-1, 0, 0, 1), (0, 1, 1, 0)])
def test_nvdec_applies_a_mirroring_display_matrix(tmp_path, matrix):
    path = add_display_matrix(write_color_video(tmp_path / "a.mp4"), *matrix)
    readers = None, NvdecReader(CudaDevice(0))
    expected, actual = (next(open_video(path, nvdec=reader).read_frames()) for reader in readers)
    assert np.abs(actual.to_rgb_array().astype(int) - expected.to_rgb_array()).mean() < 3


@pytest.mark.parametrize("encoding", [{"codec": "mpeg4"}, {}], ids=["mpeg4", "h264"])
def test_nvdec_rejects_a_corrupt_video(tmp_path, encoding):
    path = write_color_video(tmp_path / "a.avi", **encoding)
    corrupt_packet(path, path, 0)
    for nvdec in (None, NvdecReader(CudaDevice(0))):
        with pytest.raises(VideoError, match="corrupt"):
            list(open_video(path, nvdec=nvdec).read_frames())


def test_nvdec_workers_extract_every_modality_as_cpu_workers_do(tmp_path):
    """Every fourth video is corrupt or has a pixel format that NVDEC does not decode."""
    for index in range(400):
        path = tmp_path / f"clips/class{index % 2}/{index:03}.avi"
        save_poses(path.with_suffix(".npz"), create_standing_poses(8, 160, 120, 2))
        if index < 8:
            encoding = {"pixel_format": "yuv444p10le"} if index == 3 else {"codec": "mpeg4"}
            write_color_video(path, index, **encoding)
        else:
            shutil.copy(tmp_path / f"clips/class{index % 2}/{index % 8:03}.avi", path)
        if index == 7:
            corrupt_packet(path, path, 0)
    options = [word for name in ("jfp", "jap", "rgb") for word in ("--modality", name)]
    options += ["--root", tmp_path / "clips", "--crop-size", 64]
    run_jolo("extract", *options, "--out", tmp_path / "cpu", "--device", "cpu", status=1)
    options += ["--out", tmp_path / "nvdec", "--workers", 1, "--nvdec"]
    output = run_jolo("extract", *options, status=1).output
    assert "decoded on NVDEC" in output and "disabled" not in output
    assert read_failures(tmp_path / "nvdec") == read_failures(tmp_path / "cpu")
    expected, actual = Shards(tmp_path / "cpu"), Shards(tmp_path / "nvdec")
    for modality, tolerance in (("jfp", KERNEL_TOLERANCE), ("jap", 0.5), ("rgb", 2)):
        assert actual.ids_with(modality) == expected.ids_with(modality)
        for clip in expected.ids_with(modality):
            errors = actual.read(clip, modality).astype(float) - expected.read(clip, modality)
            assert np.abs(errors).mean() < tolerance, (clip, modality)


def test_doctor_finds_the_kernel_and_nvdec():
    output = run_jolo("doctor").output
    assert re.search(r"CUDA flow kernel +yes", output), output
    assert re.search(r"NVDEC through PyAV +yes", output), output


def test_the_appearance_encoder_agrees_with_the_cpu(tiny_encoder):
    import torch

    from models.appearance.encoder import AppearanceEncoder
    from models.recipes import AppearanceConfig

    clips = np.random.default_rng(0).integers(256, size=(3, 16, 224, 224, 3), dtype=np.uint8)
    expected, actual = (
        AppearanceEncoder(AppearanceConfig(str(tiny_encoder)), torch.device(name)).embed_clips(
            clips
        )
        for name in ("cpu", "cuda")
    )
    assert np.abs(actual - expected).max() < 0.02 * np.abs(expected).max()
