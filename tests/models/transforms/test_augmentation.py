from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from models.recipes import Recipe, SkeletonInputConfig, resolve_recipe_defaults
from models.training.builtin_recipes import RECIPES
from models.transforms.augmentation import SkeletonAugmentation
from pipeline import JoloError
from pipeline.poses.layouts import LAYOUTS, Layout
from tests.models.transforms.helpers import CLIP, NTU, prepare_input


def augment_copies(clip, **options):
    """Return 20 augmentations of (frames, joints, axes) points, from one batch."""
    config = SkeletonInputConfig(**{"rotation": 0, "scale": 0} | options)
    points = torch.from_numpy(clip).permute(2, 1, 0)[None, :, :, None].expand(20, -1, -1, -1, -1)
    augmented = SkeletonAugmentation(config, NTU.layout, clip.shape[2])(
        points.contiguous(),
        torch.ones_like(points[:, :1]),
        torch.linspace(0, 1, len(clip)),
        torch.Generator().manual_seed(0),
    )
    return augmented[:, :, :, 0].permute(0, 3, 2, 1).numpy()


def sample_augmented_poses(**options):
    """Return 20 augmentations of one pose, and the unaugmented pose."""
    recipe = Recipe(skeleton=SkeletonInputConfig(frames=1, rotation=0, scale=0, **options))
    samples = [prepare_input("joint", CLIP[:1], recipe, seed=seed) for seed in range(20)]
    return np.array(samples)[:, 0, 0], prepare_input("joint", CLIP[:1], recipe)[0, 0]


@pytest.mark.parametrize("dataset", ["custom", "utd-mhad"])
def test_motion_direction_is_preserved_if_classes_are_not_flip_invariant(dataset):
    recipe = RECIPES["default"]("agcn", replace(NTU, dataset=dataset))
    recipe = resolve_recipe_defaults(recipe, 400, 80)
    clip = CLIP[:1] + np.linspace((0, 0, 0), (1, 0, 0), 80, dtype="f4")[:, None, None]
    original = prepare_input("joint", clip, recipe)[0, :, 0]
    for seed in range(30):
        augmented = prepare_input("joint", clip, recipe, seed=seed)[0, :, 0]
        assert (augmented[-1] - augmented[0]) @ (original[-1] - original[0]) > 0


def test_a_flip_swaps_left_and_right_joints():
    samples, pose = sample_augmented_poses(mirror=True)
    flipped = samples[(samples != pose).any(axis=(1, 2))]
    left, right = map(NTU.layout.joints.index, ("left_hand", "right_hand"))
    assert 3 < len(flipped) < 17 and np.allclose(flipped[:, left], pose[right] * (-1, 1, 1))


def test_posture_offsets_each_bone_by_a_fraction_of_its_length():
    samples, pose = sample_augmented_poses(posture=0.1)
    joints, parents = np.array(NTU.layout.bones).T
    bones = pose[joints] - pose[parents]
    offsets = samples[:, joints] - samples[:, parents] - bones
    offsets /= np.linalg.norm(bones, axis=1)[:, None]
    assert offsets.std() == pytest.approx(0.1, rel=0.1) and abs(offsets.mean()) < 0.01


@pytest.mark.parametrize("axis_count", [2, 3])
def test_vigour_scales_motion_and_posture_adds_no_motion(axis_count):
    clip = (CLIP[0] + np.float32([0, 1, 2])[:, None, None])[..., :axis_count]
    velocities = np.diff(augment_copies(clip, posture=0.1, vigour=0.3), axis=1).reshape(20, -1)
    gains = velocities.mean(axis=1)
    assert velocities.std(axis=1).max() < 1e-5
    assert 0.7 < min(gains) < 0.85 and 1.15 < max(gains) < 1.3


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_flip_maps_bones_to_bones(layout):
    flip = layout.flip_indices
    assert {(flip[joint], flip[parent]) for joint, parent in layout.bones} == set(layout.bones)


@pytest.mark.parametrize("joints", [("head", "LHand", "RHand"), ("head", "left_hand", "tail")])
def test_a_layout_without_left_right_pairs_cannot_be_flipped(joints):
    with pytest.raises(JoloError, match="left_X and right_X"):
        _ = Layout("custom", joints, (0, 0, 0)).flip_indices


@pytest.mark.parametrize(("normalization", "vertical_axis"), [("body", 1), ("pyskl", 2)])
def test_yaw_rotation_preserves_joint_heights(normalization, vertical_axis):
    samples, pose = sample_augmented_poses(turn=1, normalisation=normalization)
    assert np.allclose(samples[..., vertical_axis], pose[:, vertical_axis], atol=1e-5)
    assert samples[..., 0].std(axis=0).max() > 0.01


def test_drift_translates_a_static_point_linearly_over_time():
    trajectories = augment_copies(np.zeros((5, 25, 2), np.float32), drift=True)[:, :, 0]
    starts, ends = trajectories[:, 0], trajectories[:, -1]
    assert np.allclose(trajectories, np.linspace(starts, ends, 5, axis=1), atol=1e-6)
    assert 0.15 < np.abs(ends - starts).max() < 0.41


def test_each_clip_of_a_batch_gets_its_own_rotation_within_the_limit():
    basis = np.zeros((1, 25, 3), np.float32)
    basis[0, :3] = np.eye(3)
    matrices = augment_copies(basis, rotation=0.3)[:, 0, :3].transpose(0, 2, 1)
    assert np.allclose(matrices @ matrices.transpose(0, 2, 1), np.eye(3), atol=1e-6)
    angles = Rotation.from_matrix(matrices).as_euler("xyz")
    assert np.abs(angles).max() < 0.3 and angles.std(axis=0).min() > 0.12


@pytest.mark.parametrize("axis_count", [2, 3])
def test_augmentation_keeps_missing_joints_and_persons_zero(axis_count):
    clip = CLIP.copy()
    clip[:, :, 5] = np.nan
    inputs = prepare_input("joint", clip, settings=replace(NTU, dimensions=axis_count), seed=0)
    assert not inputs[1].any() and inputs[0].any(axis=2).sum(axis=1).tolist() == [24] * 64
