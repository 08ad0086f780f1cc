import numpy as np
import pytest
import torch
from torch.nn import functional

from models.recipes import PatchInputConfig
from models.transforms.patch_transform import PatchTransform
from tests.helpers import create_grid
from tests.models.transforms.helpers import DEFAULT_RECIPE


def test_jitter_preserves_rotational_flow_and_absent_persons():
    flow = 0.01j * create_grid(8, 8)
    clips = torch.zeros(32, 2, 1, 14, 128)
    clips[:, 0] = torch.from_numpy(np.stack([flow.real, flow.imag], axis=-1).ravel())
    transform = PatchTransform("jfp", DEFAULT_RECIPE.patches)
    jittered = transform(clips)
    assert not jittered[:, 1].any() and jittered[:, 0].std(dim=0).min() > 1e-3
    center = jittered[:, 0, 0, 0].view(-1, 8, 8, 2)[:, 3:5, 3:5]
    min_zoom = 1 - DEFAULT_RECIPE.patches.jitter
    x_gradient = center[:, 0, 1] - center[:, 0, 0]  # in rotational flow, only v depends on x
    assert x_gradient[:, 0].abs().max() < 1e-4 and x_gradient[:, 1].min() > 0.0099 * min_zoom
    assert torch.allclose(transform.eval()(clips), clips.asinh(), atol=1e-6)


@pytest.mark.parametrize(("modality", "channel_count"), [("jdp", 1), ("jap", 3)])
def test_jitter_resamples_as_grid_sample_does(modality, channel_count, monkeypatch):
    affine_grid, grids = functional.affine_grid, []

    def record_grid(*arguments, **options):
        grids.append(affine_grid(*arguments, **options))
        return grids[-1]

    monkeypatch.setattr(functional, "affine_grid", record_grid)
    images = torch.rand(6, 8, 8, channel_count)
    actual = PatchTransform(modality, PatchInputConfig(jitter=0.3))(images.view(6, 1, 1, 1, -1))
    expected = functional.grid_sample(
        images.movedim(3, 1), grids[0], padding_mode="border", align_corners=False
    )
    scale = 255 if modality == "jap" else 1
    assert torch.allclose(scale * actual.view_as(images), expected.movedim(1, 3), atol=1e-5)


def test_skipping_absent_persons_gives_the_result_of_static_shapes():
    clips = torch.randn(4, 2, 3, 14, 128)
    clips[0, 1] = clips[1, 0] = clips[2] = 0
    transform, outputs = PatchTransform("jfp", DEFAULT_RECIPE.patches, has_mean_flow=True), []
    for is_static in (False, True):
        torch.manual_seed(0)
        outputs.append(transform(clips, is_static))
    assert torch.allclose(*outputs, atol=1e-5) and outputs[0][3].all()
    assert not transform(torch.zeros_like(clips)).any()


def test_a_kept_mean_flow_moves_from_the_cells_to_two_channels():
    cells = torch.arange(64.0)[:, None] * torch.tensor([1, -2])
    for mean_channels in (True, False):
        config = PatchInputConfig(squash=False, mean_channels=mean_channels)
        transform = PatchTransform("jfp", config, has_mean_flow=True).eval()
        output = transform(cells.view(1, 1, 1, 1, 128)).ravel().tolist()
        assert output[:2] == [-31.5, 63] and output[128:] == [31.5, -63][: 2 * mean_channels]
        assert transform.out_channels == len(output)
