import numpy as np
import pytest
import torch

from models.backbones.registry import BACKBONES
from models.recipes import Recipe, SkeletonInputConfig
from models.training.builtin_recipes import RECIPES
from pipeline.config import FeatureConfig
from pipeline.poses.layouts import LAYOUTS
from tests.models.transforms.helpers import CLIP, NTU, create_stream, prepare_input


def test_the_paper_recipe_produces_the_published_input_shapes():
    recipe = RECIPES["paper"]("agcn", NTU)
    assert prepare_input("joint", CLIP, recipe).shape == (2, 300, 25, 3)
    flow = np.random.default_rng(0).normal(size=(40, 1, 14, 8, 8, 2)).astype(np.float16)
    inputs = torch.from_numpy(prepare_input("jfp", flow, recipe))
    [folded] = create_stream("jfp", recipe).build_network().convert(inputs[None]).numpy()
    assert folded.shape == (2, 128, 14, 64) and not folded[1].any()
    assert np.array_equal(folded[0, 3], flow[1, 0, ..., 1].reshape(14, 64))
    assert np.array_equal(folded[0, 80:], folded[0, :48])


@pytest.mark.parametrize("backbone", [name for name in BACKBONES if BACKBONES[name].paper])
def test_kinetics_inputs_are_finite_under_each_published_recipe(backbone):
    settings = FeatureConfig("kinetics400", LAYOUTS["openpose18"], 2)
    clip = np.random.default_rng(0).uniform(1, 250, (299, 2, 18, 3)).astype(np.float32)
    clip[:100], clip[..., 1, :] = np.nan, np.nan
    stream = create_stream("bone", RECIPES["paper"](backbone, settings), settings)
    assert stream.prepare_input(clip, (340, 256)).shape == stream.input_shape
    inputs = stream.prepare_input(clip, (340, 256), torch.Generator().manual_seed(0))
    assert np.isfinite(inputs).all() and inputs.any()


def test_inference_averages_the_logits_of_the_views():
    recipe = Recipe(skeleton=SkeletonInputConfig(frames=2, views=5))
    stream = create_stream("joint", recipe)
    network, clips = stream.build_network().eval(), torch.randn(2, *stream.input_shape)
    view_logits = torch.stack([network.body(view) for view in clips.chunk(5, dim=2)])
    assert torch.allclose(network(clips), view_logits.mean(dim=0), rtol=1e-4, atol=1e-4)
