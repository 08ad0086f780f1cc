"""CUDA kernel tests that need no GPU: NVRTC compilation, and the source compiled for the host."""

import re

import numpy as np
import pytest

from pipeline.diagnostics.environment_check import compute_error_against_cpu, create_test_batch
from pipeline.flow import cuda
from pipeline.flow.config import FlowConfig, PyramidLevel
from pipeline.flow.solvers import batch_patch_pairs, build_solver
from pipeline.video import device_frame
from tests.host_kernel import HostDevice


def create_solver(library, settings, backwards=False):
    return cuda.CudaSolver(settings, HostDevice(library, backwards))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("module", "name"), [(cuda, b"tvl1"), (device_frame, b"crop_regions")])
def test_nvrtc_compiles_kernels_without_register_spills(architecture, module, name):
    nvrtc = pytest.importorskip("cupy.cuda").nvrtc
    program = nvrtc.createProgram(module.SOURCE, "kernel.cu", [], [])
    nvrtc.compileProgram(program, ["--std=c++17", f"-arch={architecture}", "--ptxas-options=-v"])
    assert name in nvrtc.getCUBIN(program)
    assert set(re.findall(r"(\d+) bytes spill stores", nvrtc.getProgramLog(program))) == {"0"}


@pytest.mark.parametrize("step", [0.6, 1.0, 2.7])
def test_pooled_flow_matches_the_cpu_solver(library, step):
    solver = create_solver(library, FlowConfig())
    assert compute_error_against_cpu(solver, create_test_batch(12, step)) < 1e-3


def test_flow_config_applies_to_both_solvers(library):
    settings = FlowConfig(
        (PyramidLevel(20, 1, 4), PyramidLevel(32, 1, 3)), data_weight=0.05, coupling=0.3
    )
    batch = create_test_batch(6)
    flow = create_solver(library, settings).solve_dense(batch)
    assert np.abs(flow - build_solver("fused", settings, None).solve_dense(batch)).mean() < 1e-4
    assert np.abs(flow - build_solver("fused", FlowConfig(), None).solve_dense(batch)).mean() > 0.05


def test_flow_is_independent_of_thread_order(library):
    batch = create_test_batch(3)
    forwards, backwards = (
        create_solver(library, FlowConfig(), b).solve_pooled(batch) for b in (0, 1)
    )
    assert np.array_equal(forwards, backwards)


def test_identical_patches_give_exactly_zero(library):
    noise = np.random.default_rng(0).integers(0, 256, (2, 32, 32), np.uint8)
    solver = create_solver(library, FlowConfig())
    assert not solver.solve_dense(batch_patch_pairs(noise, noise)).any()
