import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from models.training.builtin_recipes import RECIPES
from tests.models.transforms.helpers import CLIP, NTU, prepare_input


def test_published_stgcn_input_is_raw_and_padded():
    inputs = prepare_input("joint", CLIP, RECIPES["paper"]("stgcn", NTU))
    assert np.array_equal(inputs[0, :80], CLIP[:, 0]) and not inputs[0, 80:].any()


def test_published_agcn_input_is_centered_with_the_shoulders_along_x():
    person = prepare_input("joint", CLIP, RECIPES["paper"]("agcn", NTU))[0]
    shoulders = person[0, 8] - person[0, 4]
    assert not person[:, 1].any() and shoulders[0] > 0 and np.abs(shoulders[1:]).max() < 1e-5


def test_default_input_is_invariant_to_translation_scale_and_yaw():
    rotation = Rotation.from_euler("y", 1).as_matrix().astype(np.float32)
    transformed = 1.3 * CLIP @ rotation + np.float32((1, 2, 3))
    assert prepare_input("joint", transformed) == pytest.approx(prepare_input("joint"), abs=1e-4)
