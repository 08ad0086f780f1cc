from dataclasses import replace

import numpy as np
import pytest

from models.recipes import PADDED_SKELETON, Recipe
from tests.models.transforms.helpers import CLIP, NO_FLIP_RECIPE, NTU, prepare_input


def test_bones_and_motion_are_differences_and_missing_joints_stay_zero():
    clip = CLIP.copy()
    clip[:, :, 5] = np.nan
    joint, bone, motion = (
        prepare_input(name, clip, NO_FLIP_RECIPE)[0] for name in ("joint", "bone", "joint-motion")
    )
    assert bone[:, 10] == pytest.approx(joint[:, 10] - joint[:, 9], abs=1e-6)
    assert not joint[:, 5].any() and not bone[:, [5, 6, 20]].any()
    for joint_view, motion_view in zip(np.split(joint, 5), np.split(motion, 5), strict=True):
        assert motion_view[:-1, 10] == pytest.approx(np.diff(joint_view[:, 10], axis=0), abs=1e-6)
        assert not motion_view[-1].any()


def test_inference_flips_every_second_view_if_training_flips():
    unflipped = np.split(prepare_input("bone", CLIP, NO_FLIP_RECIPE)[0], 5)
    views = np.split(prepare_input("bone")[0], 5)
    assert np.array_equal(views[::2], unflipped[::2])
    assert np.allclose(views[1], unflipped[1][:, NTU.layout.flip_indices] * (-1, 1, 1))


def test_2d_pose_scores_do_not_count_as_motion():
    settings = replace(NTU, dimensions=2)
    noisy_clip = CLIP.copy()
    noisy_clip[:20:2, ..., 2] = 0
    actual = prepare_input("joint", noisy_clip, NO_FLIP_RECIPE, settings=settings)
    expected = prepare_input("joint", CLIP, NO_FLIP_RECIPE, settings=settings)
    assert np.array_equal(actual[..., :2], expected[..., :2])


@pytest.mark.parametrize("name", ["joint", "bone", "joint-motion", "bone-motion"])
def test_a_single_frame_clip_is_repeated(name):
    inputs = prepare_input(name, CLIP[:1], seed=0)
    assert inputs.shape == (2, 64, 25, 3) and np.isfinite(inputs).all()
    assert np.allclose(inputs, inputs[:, :1], atol=1e-6)
    assert (np.abs(inputs).max() > 1e-3) == ("motion" not in name)


def test_training_crops_consecutive_frames_at_every_valid_offset():
    config = replace(PADDED_SKELETON, frames=6, window=4, normalisation="raw")
    clip = np.arange(6, dtype=np.float32)[:, None, None, None] * np.ones((1, 25, 3), np.float32)
    crops = [prepare_input("joint", clip, Recipe(skeleton=config), seed=seed) for seed in range(20)]
    expected = {(0, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 5)}
    assert {tuple(crop[0, :, 0, 0]) for crop in crops} == expected
