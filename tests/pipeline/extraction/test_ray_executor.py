"""Task sizing with a mock of Ray, and fault tolerance on a two-node loopback cluster."""

import os
from unittest.mock import Mock

import psutil
import pytest

from pipeline import Shards
from pipeline.config import FeatureConfig
from pipeline.extraction.local_executor import ExecutionOptions
from pipeline.extraction.ray_executor import RayExecutor
from pipeline.poses.layouts import JOLO14
from tests.helpers import PROJECT_DIRECTORY, run_jolo, start_jolo, wait_until, write_tiny_dataset
from tests.pipeline.extraction.test_driver import assert_same_features


@pytest.mark.parametrize(("device", "expected"), [("auto", (6, 1)), ("cpu", (8, 0))])
def test_a_task_requests_one_gpu_with_its_cores_or_the_smallest_node(device, expected):
    ray = Mock()
    ray.nodes.return_value = [
        {"Alive": True, "Resources": {"CPU": 24.0, "GPU": 4.0}},
        {"Alive": True, "Resources": {"CPU": 8.0}},
        {"Alive": False, "Resources": {"CPU": 2.0, "GPU": 1.0}},
    ]
    RayExecutor(ray, FeatureConfig("custom", JOLO14, 2), ExecutionOptions(device))
    task_options = ray.remote.call_args.kwargs
    assert (task_options["num_cpus"], task_options["num_gpus"]) == expected


def list_worker_processes(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    try:
        return [p for p in raylet.children(recursive=True) if "spawn_main" in " ".join(p.cmdline())]
    except psutil.NoSuchProcess:
        return []


@pytest.fixture
def cluster(monkeypatch):
    for name, value in {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every address on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "500",
        "PYTHONPATH": os.fspath(PROJECT_DIRECTORY),
    }.items():
        monkeypatch.setenv(name, value)
    cluster = pytest.importorskip("ray.cluster_utils").Cluster()
    yield cluster
    cluster.shutdown()


def test_tasks_of_a_killed_node_are_retried(cluster, tmp_path):
    root = write_tiny_dataset(tmp_path / "clips", 200, 16)
    run_jolo("extract", "--root", root, "--out", tmp_path / "local", "--device", "cpu")
    node_options = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    cluster.add_node(include_dashboard=False, **node_options)
    killed_node = cluster.add_node(**node_options)

    options = ["--out", tmp_path / "ray", "--ray", cluster.address, "--device", "cpu"]
    driver = start_jolo("extract", "--root", root, *options)
    wait_until(lambda: list_worker_processes(killed_node) or driver.poll() is not None)
    assert driver.poll() is None, driver.communicate()[0]
    cluster.remove_node(killed_node, allow_graceful=False)
    output = driver.communicate(timeout=180)[0]

    assert driver.returncode == 0 and "2 Ray node(s)" in output, output
    assert len(Shards(tmp_path / "ray").ids) == 200
    assert_same_features(tmp_path / "ray", tmp_path / "local")
