"""What each release wrote must open. Add a directory for a new format, and never change one."""

import json

import numpy as np
import pytest

from models.run import Run
from models.training.run_validation import compute_digest
from pipeline import Shards
from tests import reference
from tests.helpers import PROJECT_DIRECTORY, create_standing_poses

DIRECTORIES = sorted((PROJECT_DIRECTORY / "tests/released").iterdir())
every_release = pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda path: path.name)
every_reference = pytest.mark.parametrize(
    "directory",
    [path for path in DIRECTORIES if (path / "reference").exists()],
    ids=lambda path: path.name,
)


@every_release
def test_released_shards_open(directory):
    shards = Shards(directory / "shards")
    shards.require_complete()
    assert [shards.entry(clip).label for clip in shards.ids] == ["class0", "class1"]
    assert np.array_equal(
        shards.read("class0/0000")[..., :2], create_standing_poses(3, 30, 24, 0.4)
    )
    assert shards.read("class1/0001", "jfp").shape == (1, 1, 14, 8, 8, 2)


@every_release
def test_released_state_dict_keys_and_shapes_are_unchanged(directory):
    """Weights are too large to keep, so a digest of their names and shapes stands for them."""
    run = Run.open(directory)
    for name, expected in json.loads((directory / "weights.json").read_text()).items():
        state = run.get_stream(name).build_network().state_dict()
        assert compute_digest((key, state[key].shape) for key in sorted(state)) == expected


def test_a_run_without_the_newer_keys_predicts_from_one_view():
    run = Run.open(PROJECT_DIRECTORY / "tests/released/format-1")
    assert run.get_stream("joint").input_shape[1] == run.get_stream("jfp").input_shape[1] == 16


@every_reference
@pytest.mark.parametrize("dataset", reference.MODALITIES)
def test_extraction_reproduces_released_features(directory, dataset, tmp_path):
    expected = Shards(directory / "reference/shards" / dataset)
    actual = reference.extract_shards(directory / "reference", dataset, tmp_path)
    assert actual.ids == expected.ids and actual.settings == expected.settings
    # (mean, maximum) absolute error. TV-L1 amplifies rounding, which differs between processors.
    tolerances = {
        "skeleton": (0, 0),
        "jfp": (0.0005, 0.05),
        "jap": (0.01, 1),
        "jdp": (1e-5, 1e-3),
        "rgb": (0.1, 8),
    }
    for modality in ("skeleton", *reference.MODALITIES[dataset]):
        for clip in expected.ids:
            values = [shards.read(clip, modality) for shards in (actual, expected)]
            assert values[0].shape == values[1].shape and values[0].dtype == values[1].dtype
            first, second = (np.nan_to_num(array.astype(float), nan=-1e6) for array in values)
            errors = np.abs(first - second)
            assert errors.mean() <= tolerances[modality][0], (clip, modality)
            assert errors.max() <= tolerances[modality][1], (clip, modality)


@every_reference
@pytest.mark.parametrize("run_name", reference.RUNS)
def test_networks_reproduce_released_logits(directory, run_name, tmp_path):
    recorded = np.load(directory / "reference/logits.npz")
    for stream, actual in reference.compute_logits(
        directory / "reference", run_name, tmp_path
    ).items():
        expected = recorded[f"{run_name}/{stream}"]
        # Relative to the variation between clips, so that ignoring the input cannot pass.
        tolerance = 0.01 * np.ptp(expected, axis=0).max()
        assert np.abs(actual - expected).max() < tolerance, stream
