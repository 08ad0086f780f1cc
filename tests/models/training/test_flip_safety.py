import numpy as np
import pytest

from models.recipes import PatchInputConfig, Recipe
from models.run import Run
from pipeline.poses.layouts import JOLO14
from tests.helpers import create_grid, create_standing_poses, run_jolo, save_poses
from tests.models.transforms.helpers import prepare_input

# The joints that move, and their displacement.
ACTIONS = {
    "step left": (slice(None), (-30, 0)),
    "step right": (slice(None), (30, 0)),
    "raise right hand": (slice(3, 5), (0, -30)),
    "squat": (slice(0, 9), (0, 20)),
}


@pytest.mark.parametrize(
    ("labels", "clip_count", "reason"),
    [
        (list(ACTIONS), 8, "they exchange step left, step right"),
        (["raise right hand", "squat", "step left"], 8, None),
        (["raise right hand", "squat"], 4, "there are too few clips"),
    ],
)
def test_flips_are_used_unless_they_exchange_classes(tmp_path, extract, labels, clip_count, reason):
    rng = np.random.default_rng(0)
    for label in labels:
        for index in range(clip_count):
            keypoints = create_standing_poses(12) + rng.normal(0, 1, (12, 1, 14, 2))
            joints, displacement = ACTIONS[label]
            keypoints[:, :, joints] += np.linspace(0, displacement, 12)[:, None, None]
            save_poses(tmp_path / f"clips/{label}/{index}.npz", keypoints)
    paths = ["--data", extract(tmp_path / "clips")[1].directory, "--out", tmp_path / "run"]
    output = run_jolo("train", *paths, "--epochs", 0, "--stream", "joint").output
    assert Run.open(tmp_path / "run").model_config.recipe.skeleton.mirror == (reason is None)
    assert (f"because {reason}" in output) == (reason is not None)


def test_a_flip_mirrors_the_joints_cells_and_vectors_of_flow():
    """A flip reverses a rotation, keeps an expansion, and moves both to the other side."""
    positions, patches = create_grid(8, 8) - (3.5 + 3.5j), np.zeros((14, 8, 8), complex)
    expected = patches.copy()
    patches[JOLO14.joints.index("right_wrist")] = (0.5 + 1j) * positions
    expected[JOLO14.joints.index("left_wrist")] = (0.5 - 1j) * positions
    recipe = Recipe(patches=PatchInputConfig(frames=1, views=2, mirror=True))
    clip = np.float16(patches.view(float)).reshape(1, 1, 14, 8, 8, 2)
    views = prepare_input("jfp", clip, recipe)[0]
    assert np.array_equal(views, np.stack([patches, expected]).view(float).reshape(2, 14, 128))
