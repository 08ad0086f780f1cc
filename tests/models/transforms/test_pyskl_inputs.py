"""`sampling: pyskl`, against values calculated from the definition of each step."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from models.recipes import Recipe, SkeletonInputConfig
from models.transforms.sampling import sample_pyskl_indices
from pipeline.config import FeatureConfig
from pipeline.poses.layouts import LAYOUTS
from tests.models.transforms.helpers import NTU, create_stream

COCO = FeatureConfig("custom", LAYOUTS["coco17"], 2)
CONFIG = SkeletonInputConfig(
    frames=5, sampling="pyskl", normalisation="pyskl", crop=0, rotation=0, scale=0
)


def prepare_input(name, clip, settings=COCO, size=(200, 100), generator=None, **overrides):
    recipe = Recipe(skeleton=replace(CONFIG, **overrides))
    return create_stream(name, recipe, settings).prepare_input(clip, size, generator)


def create_clip():
    """Normalized, the nose moves through x = 0, 0.1, 0.3, and the left hip disappears."""
    clip = np.tile(np.float32([100, 50, 1]), (3, 1, 17, 1))
    clip[:, 0, 0] = [(100, 25, 0.8), (110, 25, 0.6), (130, 25, 0.4)]
    clip[:, 0, 11] = [(150, 100, 1), (150, 100, 1), (np.nan,) * 3]
    return clip


@pytest.mark.parametrize(
    ("name", "joint", "expected"),
    [
        ("joint", 0, [(0, -0.5, 0.8), (0.1, -0.5, 0.6), (0.3, -0.5, 0.4)]),
        ("joint-motion", 0, [(0.1, 0, 0.7), (0.2, 0, 0.5), (0, 0, 0)]),
        ("joint-motion", 11, [(0, 0, 1), (-0.5, -1, 0.5), (0, 0, 0)]),
        ("bone", 11, [(0.5, 1.5, 0.9), (0.4, 1.5, 0.8), (-0.3, 0.5, 0.2)]),
        ("bone-motion", 11, [(-0.1, 0, 0.85), (-0.7, -1, 0.5), (0, 0, 0)]),
    ],
)
def test_features_are_computed_before_a_short_clip_loops(name, joint, expected):
    inputs = prepare_input(name, create_clip())
    assert inputs.shape == (2, 5, 17, 3) and inputs.dtype == np.float32 and not inputs[1].any()
    assert inputs[0, :, joint] == pytest.approx(np.array(expected + expected[:2]), abs=1e-6)


def test_motion_in_a_long_clip_is_between_adjacent_frames():
    clip = np.ones((50, 1, 17, 3), np.float32)
    clip[..., 0] = np.arange(50)[:, None, None]
    assert prepare_input("joint-motion", clip)[0, :4, :, 0] == pytest.approx(0.01, abs=1e-6)


def test_2d_keeps_empty_frames_and_assumes_full_hd_for_an_unknown_size():
    clip = np.tile(np.float32([480, 810, 1]), (2, 1, 17, 1))
    clip[1] = np.nan
    assert prepare_input("joint", clip, size=(0, 0))[0, :2, 0].tolist() == [[-0.5, 0.5, 1], [0] * 3]


@pytest.mark.parametrize("sampling", ["pyskl", "uniform"])
def test_unit_normalization_maps_the_frame_and_its_flip_to_the_unit_square(sampling):
    options = {"normalisation": "unit", "sampling": sampling, "views": 2, "mirror": True}
    inputs = prepare_input("joint", create_clip()[2:], frames=1, **options)
    assert np.allclose(inputs[0, :, 0], [(0.65, 0.25, 0.4), (0.35, 0.25, 0.4)])


def test_3d_is_aligned_to_the_most_often_visible_person_in_that_persons_frames():
    clip = np.full((4, 2, 25, 3), np.nan, np.float32)
    clip[1:, 1] = (1, 2, 3)
    clip[1:, 1, 0], clip[1:, 1, 8] = (1, 1, 3), (2, 2, 3)  # the spine along y, shoulders along x
    clip[:2, 0] = (4, 4, 3)
    inputs = prepare_input("joint", clip, NTU)
    assert np.allclose(inputs[0, :, 0], (0, 0, -1), atol=1e-6)
    expected = [(3, 0, 2), (0, 0, 0), (0, 0, 0), (3, 0, 2), (0, 0, 0)]
    assert np.allclose(inputs[1, :, 0], expected, atol=1e-6)


def test_views_of_a_short_clip_start_at_even_offsets_and_alternate_flips():
    inputs = prepare_input("joint", create_clip(), frames=4, views=2, mirror=True)
    assert inputs[0, :, 0, 0] == pytest.approx([0, 0.1, 0.3, 0, -0.1, -0.3, 0, -0.1], abs=1e-6)


def test_training_loops_from_every_frame():
    generator = torch.Generator().manual_seed(0)
    inputs = (
        prepare_input("joint", create_clip(), generator=generator, views=3) for _ in range(20)
    )
    starts = {round(float(values[0, 0, 0, 0]), 3) for values in inputs}
    assert starts == {0, 0.1, 0.3}


@pytest.mark.parametrize(
    ("frame_count", "expected"),
    [
        (1, [[0, 0, 0, 0, 0], [0, 0, 0, 0, 0]]),
        (4, [[0, 1, 2, 3, 0], [2, 3, 0, 1, 2]]),
        (8, [[0, 1, 3, 5, 7], [0, 2, 4, 5, 6]]),
        (43, [[7, 14, 22, 33, 39], [4, 8, 21, 32, 35]]),
    ],
)
def test_inference_selects_the_frames_recorded_from_pyskl(frame_count, expected):
    assert sample_pyskl_indices(torch.tensor([frame_count]), 5, 0, None, 2).tolist() == [expected]


def test_training_omits_single_frames_or_takes_one_from_each_segment():
    lengths, generator = torch.tensor([8, 20]).repeat(200), torch.Generator().manual_seed(0)
    indices = sample_pyskl_indices(lengths, 5, 0, generator)[:, 0]
    medium, long = indices[::2], indices[1::2]
    assert medium.diff().unique().tolist() == [1, 2] and medium.unique().tolist() == [*range(8)]
    assert (long // 4 == torch.arange(5)).all() and len(long.unique()) == 20
