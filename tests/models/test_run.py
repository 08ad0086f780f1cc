import json
import os
import shutil

import pytest

from models.run import FORMAT_VERSION, Run
from models.scoring.fusion import Fusion
from pipeline.errors import JoloError
from tests.helpers import run_jolo


def test_a_newer_format_version_is_rejected(run, tmp_path):
    content = json.loads((run / "run.json").read_text()) | {"format_version": FORMAT_VERSION + 1}
    (tmp_path / "run.json").write_text(json.dumps(content))
    with pytest.raises(JoloError, match="Upgrade JOLO"):
        Run.open(tmp_path)


def test_fusion_weights_that_omit_a_trained_stream_are_rejected(run, tmp_path):
    directory = shutil.copytree(run, tmp_path / "run")
    (directory / "fusion.json").write_text('{"joint": 0.5, "bone": 0.5}')
    with pytest.raises(JoloError, match="out of date"):
        Run.open(directory).load_fusion()


def test_a_fusion_is_rejected_after_a_streams_weights_change(run, tmp_path):
    copy = Run.open(shutil.copytree(run, tmp_path / "run"))
    assert list(copy.load_fusion().weights) == copy.streams
    shutil.copy(copy.get_weights_path("joint"), copy.get_weights_path("bone"))
    with pytest.raises(JoloError, match="out of date"):
        copy.load_fusion()


def test_a_format_1_fusion_averages_probabilities(run, tmp_path):
    directory = shutil.copytree(run, tmp_path / "run")
    weights = {"joint": 0.5, "bone": 0.3, "jfp": 0.2}
    (directory / "fusion.json").write_text(json.dumps(weights))
    assert Run.open(directory).load_fusion() == Fusion(weights, temperatures=None)


def test_rejection_thresholds_are_optional_and_a_corrupt_file_is_named(run, tmp_path):
    copy = Run.open(shutil.copytree(run, tmp_path / "run"))
    assert len(copy.load_rejection().rules) == 7  # the subsets of three streams
    os.truncate(path := copy.directory / "rejection.json", 20)
    with pytest.raises(JoloError, match=r"rejection\.json: corrupt"):
        copy.load_rejection()
    path.unlink()
    assert copy.load_rejection() is None


@pytest.mark.parametrize(
    "name",
    [
        "run.json",
        "seen_recordings.json",
        "streams/joint/curves.json",
        "streams/joint/validation.npz",
        "streams/joint/weights.safetensors",
    ],
)
def test_a_truncated_file_is_named(run, tmp_path, name):
    path = shutil.copytree(run, tmp_path / "run") / name
    os.truncate(path, path.stat().st_size // 2)
    assert f"{path}: corrupt" in run_jolo("evaluate", tmp_path / "run", status=1).output
