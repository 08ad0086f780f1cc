import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from pipeline.utils.process_pool import WorkerPool

settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")
gc.set_threshold(100_000)  # collections are a fifth of the time of imports and graph tracing
os.environ.setdefault("OMP_NUM_THREADS", "1")  # test processes run in parallel
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.devnull}  # tests use no pretrained model
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real():
    """The directory of real files; see docs/development.md."""
    if not os.environ.get("JOLO_TEST_DATA"):
        pytest.skip("JOLO_TEST_DATA is not set")
    return Path(os.environ["JOLO_TEST_DATA"])


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """24 synthetic clips with poses and a clips.csv. Tests must not change them."""
    from pipeline.datasets.synthetic import write_dataset

    root = tmp_path_factory.mktemp("dataset")
    write_dataset(root, subject_count=4, repetition_count=1)
    return root


@pytest.fixture(scope="session")
def shards(dataset, tmp_path_factory):
    from tests.helpers import run_jolo

    output_directory = tmp_path_factory.mktemp("shards") / "drawn"
    modalities = [word for name in ("jfp", "jap", "rgb") for word in ("--modality", name)]
    run_jolo(
        "extract", "--root", dataset, "--out", output_directory, "--crop-size", 48, *modalities
    )
    return output_directory


@pytest.fixture(scope="session")
def quick_recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "quick.yaml"
    path.write_text(
        "schedule: {epochs: 3, batch_size: 8}\n"
        "video_schedule: {epochs: 2}\n"
        "skeleton: {frames: 8}\n"
        "patches: {frames: 8}\n"
        "blocks: [[12, 1], [24, 2]]\n"
        "video: {encoder: resnet10t, pretrained: false, frames: 2, hidden: 8}\n"
    )
    return path


@pytest.fixture(scope="session")
def run(shards, quick_recipe, tmp_path_factory):
    """A briefly trained run of the default streams. Tests must not retrain it."""
    from tests.helpers import run_jolo

    output_directory = tmp_path_factory.mktemp("runs") / "drawn"
    run_jolo("train", "--data", shards, "--out", output_directory, "--recipe", quick_recipe)
    return output_directory


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """The CUDA kernels, compiled for the host."""
    from tests.host_kernel import compile_for_host

    return compile_for_host(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def inline_workers(monkeypatch):
    """Run the workers' function in the test's process, which is faster and sees its patches."""

    def initialize(pool, function, *_):
        pool.function, pool.capacity = function, 1
        pool._pool = SimpleNamespace(stop=lambda: None, join=lambda: None, active=True)

    def submit(pool, item):
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(pool.function, item)

    monkeypatch.setattr(WorkerPool, "__init__", initialize)
    monkeypatch.setattr(WorkerPool, "submit", submit)


@pytest.fixture
def extract(tmp_path, inline_workers):
    """Extract a root to `shards`, and return the output and the shards."""
    from pipeline import Shards
    from tests.helpers import run_jolo

    def run_extract(root, *options, status=0):
        paths = ["--root", root, "--out", tmp_path / "shards"]
        return run_jolo("extract", *paths, *options, status=status).output, Shards(paths[-1])

    return run_extract


@pytest.fixture
def stub_estimator(monkeypatch, tmp_path):
    """The default estimator, replaced by one that finds a still person unless a frame is black."""
    from pipeline.poses import estimators

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(estimators.ESTIMATORS, "mediapipe", "tests.helpers:StubEstimator")
    estimators.get_estimator.cache_clear()
    yield estimators.get_estimator("mediapipe")
    estimators.get_estimator.cache_clear()


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """A directory with a small timm model of random weights, in the hub's layout."""
    import timm
    import torch

    directory = tmp_path_factory.mktemp("encoder")
    torch.manual_seed(0)
    timm.models.save_for_hf(timm.create_model("test_resnet"), directory, safe_serialization=True)
    return directory
