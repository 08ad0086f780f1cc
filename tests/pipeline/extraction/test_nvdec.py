"""The NVDEC path without a GPU: it uses software decoders and a host build of the kernels."""

import os
import signal
import time
from contextlib import contextmanager
from itertools import islice

import av
import numpy as np
import pytest

from pipeline import JoloError, Shards
from pipeline.datasets import load_dataset
from pipeline.datasets.options import DatasetOptions
from pipeline.errors import VideoError
from pipeline.extraction import driver
from pipeline.extraction.local_executor import LocalExecutor
from pipeline.extraction.nvdec_client import NvdecClient
from pipeline.extraction.workers import CpuWorker
from pipeline.utils.process_pool import WorkerPool
from pipeline.video.decoders import open_video
from pipeline.video.probe import probe_video
from tests.helpers import (
    corrupt_packet,
    create_standing_poses,
    encode_video,
    read_failures,
    run_jolo,
    save_poses,
    wait_until,
)
from tests.host_kernel import HostBackend, HostDevice, SoftwareNvdecReader
from tests.reference import generate_images

CORNERS = np.array([(-5, -3), (7, 11), (50, 40), (200, 200)])
MODALITIES = ("jfp", "jap", "rgb")


@pytest.fixture
def nvdec(library):
    return SoftwareNvdecReader(HostDevice(library))


def write_video(path, seed=0, size=(64, 48), **encoding):
    return encode_video(path, generate_images(*size, seed), **encoding)


def read_crops(path, nvdec=None):
    frames = open_video(path, nvdec=nvdec).read_frames()
    return np.array([frame.crop_rgb(CORNERS, 9) for frame in frames])


def compute_errors(actual, expected):
    return np.abs(actual.astype(float) - expected)


@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"codec": "mpeg4"},
        {"bt709": True},
        {"codec": "mjpeg", "pixel_format": "yuvj420p"},
        *({"rotation": turn} for turn in (90, 180, 270)),
    ],
    ids=str,
)
def test_the_crop_kernel_matches_the_cpu(tmp_path, nvdec, encoding):
    path = write_video(tmp_path / "a.mp4", **encoding)
    expected = next(open_video(path).read_frames())
    actual = next(open_video(path, nvdec=nvdec).read_frames())
    assert compute_errors(actual.crop_gray(CORNERS, 20), expected.crop_gray(CORNERS, 20)).max() <= 1
    assert compute_errors(actual.crop_rgb(CORNERS, 20), expected.crop_rgb(CORNERS, 20)).max() <= 1
    assert compute_errors(actual.to_rgb_array(), expected.to_rgb_array()).mean() < 3
    assert actual.crop_gray(CORNERS[:0], 20).shape == (0, 20, 20)


def test_the_crop_kernel_reads_nv12(tmp_path, nvdec):
    with av.open(str(path := write_video(tmp_path / "a.mp4"))) as container:
        planar = next(container.decode(video=0))
    frame = nvdec._wrap_frame(planar.reformat(format="nv12"), probe_video(path))
    assert compute_errors(frame.crop_rgb(CORNERS, 9), read_crops(path)[0]).max() <= 1


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_a_reused_decoder_retains_no_state_from_the_previous_video(tmp_path, nvdec, codec):
    paths = [write_video(tmp_path / f"{seed}.avi", seed, codec=codec) for seed in range(3)]
    frames = open_video(paths[0], nvdec=nvdec).read_frames()
    list(islice(frames, 3))
    frames.close()
    for path in paths[1:]:
        assert compute_errors(read_crops(path, nvdec), read_crops(path)).max() <= 1
    assert nvdec.created_decoder_count == 1


def test_decoders_are_cached_by_codec_size_and_header_with_lru_eviction(tmp_path, nvdec):
    encodings = [{}, {"size": (48, 64)}, {"codec": "mpeg4"}, {"options": {"coder": "0"}}]
    paths = [write_video(tmp_path / f"{i}.mp4", **encoding) for i, encoding in enumerate(encodings)]
    counts = []
    for index in (0, 1, 2, 0, 3, 0, 1):
        read_crops(paths[index], nvdec)
        counts.append(nvdec.created_decoder_count)
    assert counts == [1, 2, 3, 3, 4, 4, 5]


def test_a_decoder_that_failed_is_not_reused(tmp_path, nvdec):
    intact = write_video(tmp_path / "a.avi", codec="mpeg4")
    with pytest.raises(VideoError, match="corrupt"):
        read_crops(corrupt_packet(intact, tmp_path / "b.avi", 0), nvdec)
    assert len(read_crops(intact, nvdec)) == 8 and nvdec.created_decoder_count == 2


class ConcealingReader(SoftwareNvdecReader):
    """Like hardware, its decoder reports no errors: it ignores its packets' content."""

    intact_path = None

    def _open_decoder(self, path):
        _, resources = super()._open_decoder(path)
        frames = resources.enter_context(av.open(str(self.intact_path))).decode(video=0)
        methods = {"decode": lambda packet: list(islice(frames, 1)), "flush_buffers": lambda: None}
        return type("Decoder", (), {"is_open": True} | methods), resources


def test_corrupt_mpeg4_is_rejected_even_if_the_decoder_conceals_it(tmp_path, library):
    ConcealingReader.intact_path = intact = write_video(tmp_path / "a.avi", codec="mpeg4")
    assert len(read_crops(intact, ConcealingReader(HostDevice(library)))) == 8
    with pytest.raises(VideoError, match="corrupt"):
        corrupt = corrupt_packet(intact, tmp_path / "b.avi", 0)
        read_crops(corrupt, ConcealingReader(HostDevice(library)))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Twelve videos and their CPU shards. NVDEC cannot decode clip 01, and clip 02 is corrupt."""
    directory = tmp_path_factory.mktemp("nvdec")
    for index in range(12):
        path = directory / f"clips/class{index // 6}/{index:02}.avi"
        write_video(
            path, index, **({"pixel_format": "yuv444p"} if index == 1 else {"codec": "mpeg4"})
        )
        keypoints = create_standing_poses(8, 30, 24, 0.4)
        keypoints[:, :, 3:] = keypoints[2] = np.nan  # the host build is slow
        save_poses(path.with_suffix(".npz"), keypoints)
        if index == 2:
            corrupt_packet(path, path, 0)
    options = [item for modality in MODALITIES for item in ("--modality", modality)]
    options += ["--root", directory / "clips", "--out", directory / "cpu", "--crop-size", 32]
    run_jolo("extract", *options, "--device", "cpu", status=1)
    return directory


def verify_extraction(backend, clips, output_directory, monkeypatch, fraction=1, timeout=60):
    """Extract with one CPU worker and one NVDEC worker, and compare with the CPU's shards."""
    dataset = load_dataset("custom", DatasetOptions(clips / "clips", crop_size=32))

    @contextmanager
    def start_executor(settings, *_):
        with (
            NvdecClient(backend, 2, settings, "av", timeout) as client,
            WorkerPool(CpuWorker(settings, "av", ()), 1) as pool,
        ):
            wait_until(client._worker.done)
            yield LocalExecutor(pool, [client], fraction, "av", "flow=fused", "")

    monkeypatch.setattr(driver, "start_local_executor", start_executor)
    summary = driver.extract_dataset(dataset, output_directory, modalities=MODALITIES)
    actual, expected = Shards(output_directory), Shards(clips / "cpu")
    assert read_failures(output_directory) == read_failures(clips / "cpu")
    assert summary.failed_ids == {"class0/02"}
    for modality, tolerance in (("skeleton", 0), ("jfp", 0.002), ("jap", 0.05), ("rgb", 2)):
        assert actual.ids_with(modality) == expected.ids_with(modality)
        for clip_id in expected.ids_with(modality):
            errors = compute_errors(*(s.read(clip_id, modality) for s in (actual, expected)))
            assert np.nanmean(errors) <= tolerance, (clip_id, modality)
    return summary


def test_cpu_and_nvdec_workers_consume_one_queue(clips, library, tmp_path, monkeypatch, capsys):
    summary = verify_extraction(HostBackend(library), clips, tmp_path, monkeypatch)
    # The first jobs go to NVDEC, which returns two of them, and six fill the CPU worker's queue.
    assert 2 <= summary.nvdec_count <= 4 and "disabled" not in capsys.readouterr().err


def test_the_fraction_limits_the_nvdec_job_count(clips, library, tmp_path, monkeypatch):
    assert (
        verify_extraction(HostBackend(library), clips, tmp_path, monkeypatch, 0.1).nvdec_count == 1
    )


class CrashingReader(SoftwareNvdecReader):
    def create_hwaccel(self):
        os.kill(os.getpid(), signal.SIGKILL)


class HangingReader(SoftwareNvdecReader):
    def read_frames(self, metadata):
        if metadata.path.stem == "03":
            time.sleep(600)
        return super().read_frames(metadata)


class MisorderingReader(SoftwareNvdecReader):
    def read_frames(self, metadata):
        return reversed(list(super().read_frames(metadata)))


class MissingBackend(HostBackend):
    def load(self, settings):
        raise JoloError("libnvcuvid does not load")


@pytest.mark.parametrize(
    ("backend_class", "reader_class", "cause"),
    [
        (HostBackend, CrashingReader, "crashed or hung"),
        (HostBackend, HangingReader, "crashed or hung"),
        (HostBackend, MisorderingReader, "differ from the CPU decoder's"),
        (MissingBackend, None, "libnvcuvid does not load"),
    ],
)
def test_a_failing_worker_is_disabled_once_and_its_jobs_are_retried(
    clips, library, tmp_path, monkeypatch, capsys, backend_class, reader_class, cause
):
    timeout_seconds = 5 if reader_class is HangingReader else 60
    backend = backend_class(library, reader_class)
    summary = verify_extraction(backend, clips, tmp_path, monkeypatch, 1, timeout_seconds)
    [line] = [line for line in capsys.readouterr().err.splitlines() if "disabled" in line]
    assert cause in line
    assert summary.nvdec_count == 0 or reader_class is HangingReader
