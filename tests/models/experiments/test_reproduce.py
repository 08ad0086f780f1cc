import re

import numpy as np
import pytest

from models.experiments import reproduce
from models.scoring.scores import Scores, save_scores
from tests.helpers import run_jolo


def test_tables_reuse_trained_streams_and_show_published_values(shards, quick_recipe, tmp_path):
    options = ["--data", shards, "--out", tmp_path, "--recipe", quick_recipe, "--backbone", "stgcn"]
    output = run_jolo("reproduce", 2, *options).output
    assert re.search(r"joint \+ jfp +default +[\d.]+ +90.4 +ntu60 xsub", output)
    output = run_jolo("reproduce", 3, *options).output
    assert output.count("already trained") == 2 and "no jdp shards" in output


def test_table_3_weights_modalities_equally_for_each_backbone(shards, tmp_path, monkeypatch):
    def write_scores(directory, **options):
        # The true class gets 0.55 with equal modality weights, and 0.47 with equal stream weights.
        for name, probability in {"joint": 0.3, "bone": 0.3, "jfp": 0.8, "jap": 0.1}.items():
            scores = Scores(["clip"], np.array([0]), np.array([[probability, 1 - probability]]))
            save_scores(directory / "scores" / f"{name}.npz", scores)
        return {"test_clips": 2}  # the second has no scores

    monkeypatch.setattr(reproduce, "train_run", lambda *args, **kwargs: None)
    monkeypatch.setattr(reproduce, "evaluate_run", write_scores)
    output = run_jolo("reproduce", 3, "--data", shards, "--out", tmp_path).output
    assert re.search(r"agcn +joint \+ bone \+ jfp +default +50.0 +93.8", output)
    assert re.search(r"stgcn +joint +default +0.0 +81.5", output)


def test_table_4_counts_match_the_paper():
    output = run_jolo("reproduce", 4, "--device", "cpu").output
    pairs = re.findall(r"([\d.]+) \(([\d.]+)\)", output)
    measured, published = np.array(pairs, float).reshape(4, 4, 2).T  # each (columns, networks)
    assert measured[:2] == pytest.approx(published[:2], rel=0.01)
    assert measured[2:].min() > 0
