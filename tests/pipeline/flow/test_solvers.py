import numpy as np
import pytest

from pipeline import JoloError, patch_flow
from pipeline.flow.config import FlowConfig, PyramidLevel
from pipeline.flow.devices import select_devices
from pipeline.flow.resample import resample_crops
from pipeline.flow.solvers import batch_patch_pairs, build_solver
from tests.helpers import compute_texture, create_grid


def create_shifted_patches(shift, pair_count=8):
    positions = create_grid(32, 32)
    stacks = [
        [compute_texture(positions - offset, seed) for seed in range(pair_count)]
        for offset in (0, shift)
    ]
    return np.clip(stacks, 0, 255).astype(np.uint8)


@pytest.mark.parametrize("shift", [0.4, -1.5j, 3 + 2j])
def test_flow_is_the_shift_with_x_first_and_y_down(shift):
    flow = patch_flow(*create_shifted_patches(shift))
    assert flow.shape == (8, 32, 32, 2) and flow.dtype == np.float32
    assert np.abs(flow[..., 0] + 1j * flow[..., 1] - shift).mean() < 0.05 + 0.03 * abs(shift)


def test_identical_patches_give_exactly_zero():
    noise = np.random.default_rng(0).integers(0, 256, (4, 32, 32), np.uint8)
    assert not patch_flow(noise, noise).any()


def test_flow_of_a_pair_is_independent_of_its_batch():
    first, second = np.random.default_rng(0).integers(0, 256, (2, 600, 32, 32), np.uint8)
    batched = patch_flow(first, second)
    assert np.isfinite(batched).all()
    for index in (0, 33, 599):
        assert np.array_equal(patch_flow(first[[index]], second[[index]])[0], batched[index])


def test_empty_input_gives_empty_flow():
    assert patch_flow(*np.zeros((2, 0, 32, 32), np.uint8)).shape == (0, 32, 32, 2)


@pytest.mark.parametrize("patches", [np.zeros((1, 32, 32)), np.zeros((1, 16, 16), np.uint8)])
def test_invalid_dtype_or_shape_raises(patches):
    with pytest.raises(ValueError, match="expected"):
        patch_flow(patches, patches)


def test_last_pyramid_level_must_equal_the_patch_size():
    with pytest.raises(ValueError, match="32"):
        FlowConfig(levels=(PyramidLevel(16, 1, 1),))


def test_opencv_backend_has_the_same_sign_and_scale():
    flow = build_solver("opencv", FlowConfig(), None).solve_dense(
        batch_patch_pairs(*create_shifted_patches(1 - 0.5j, 2))
    )
    assert np.median(flow, axis=(0, 1, 2)) == pytest.approx((1, -0.5), abs=0.1)


def test_pooled_flow_is_the_average_without_rescaling():
    solver, batch = (
        build_solver("fused", FlowConfig(), None),
        batch_patch_pairs(*create_shifted_patches(1 + 1j)),
    )
    dense = solver.solve_dense(batch)
    expected = dense.reshape(-1, 8, 4, 8, 4, 2).mean(axis=(2, 4))
    assert np.abs(solver.solve_pooled(batch) - expected).max() < 1e-4


def test_resampling_is_subpixel_with_integer_pixel_centers():
    ramp = np.tile(np.arange(60, dtype=np.uint8), (1, 60, 1))
    patch = resample_crops(ramp, np.float32([[30.25, 30]]), 1.0, 32)
    assert patch[0, 5] == pytest.approx(30.25 + np.arange(32) - 15.5)


def test_downsampling_does_not_alias():
    stripes = np.tile(np.uint8([0, 255]), (1, 140, 70))
    patch = resample_crops(stripes, np.float32([[70, 70]]), 4.0, 32)
    assert patch == pytest.approx(127.5, abs=1)


def test_without_a_gpu_cuda_raises_and_auto_reports_the_cause():
    selection = select_devices("auto")
    if selection.gpu_count:
        pytest.skip("this machine has a GPU")
    assert selection.description.startswith("the CPU (")
    with pytest.raises(JoloError, match="no usable GPU"):
        patch_flow(*create_shifted_patches(1), device="cuda")
