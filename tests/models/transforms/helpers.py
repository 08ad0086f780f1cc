from dataclasses import replace

import numpy as np
import torch

from models.recipes import resolve_recipe_defaults
from models.streams import ModelConfig, Stream
from models.training.builtin_recipes import RECIPES
from pipeline.config import FeatureConfig
from pipeline.poses.layouts import LAYOUTS
from tests.helpers import create_kinect_body

NTU = FeatureConfig("ntu60", LAYOUTS["kinect25"], 3)
DEFAULT_RECIPE = resolve_recipe_defaults(RECIPES["default"]("agcn", NTU), 40_000, 80)
DEFAULT_RECIPE = replace(DEFAULT_RECIPE, skeleton=replace(DEFAULT_RECIPE.skeleton, mirror=True))
NO_FLIP_RECIPE = replace(DEFAULT_RECIPE, skeleton=replace(DEFAULT_RECIPE.skeleton, mirror=False))
CLIP = np.float32([[create_kinect_body(frame, frame / 40)] for frame in range(80)])


def create_stream(name, recipe=DEFAULT_RECIPE, settings=NTU):
    return Stream(name, ModelConfig(settings, ("a", "b"), "agcn", recipe, 2))


def prepare_input(name, clip=CLIP, recipe=DEFAULT_RECIPE, *, settings=NTU, seed=None, size=(0, 0)):
    """Return the training input with `seed`, else the inference input."""
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return create_stream(name, recipe, settings).prepare_input(clip, size, generator)
