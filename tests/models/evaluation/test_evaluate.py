import csv
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from models.evaluation.evaluate import evaluate_run
from models.evaluation.report import render_report
from models.run import Run
from models.scoring.scores import Scores, load_scores
from pipeline import Shards
from pipeline.errors import JoloError


@pytest.fixture
def run_copy(run, tmp_path):
    return Run.open(shutil.copytree(run, tmp_path / "run"))


def test_a_run_contains_metrics_scores_logs_and_a_report(run):
    metrics = json.loads((run / "metrics.json").read_text())
    assert list(metrics["streams"]) == ["joint", "bone", "jfp"]
    assert metrics["fused"]["method"] == "calibrated"
    with (run / "scores.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 6 and all("/s3-" in row["clip"] for row in rows)
    accuracy = np.mean([row["fused"] == row["label"] for row in rows])
    assert metrics["fused"]["top1"] == pytest.approx(accuracy)
    assert list(run.glob("streams/jfp/logs/*/metrics.csv"))
    assert list(run.glob("streams/jfp/tensorboard/*"))
    html = (run / "report.html").read_text()
    assert all(title in html for title in ("Learning curves", "Confusion", "confused", "JFP gains"))
    assert not re.search(r"https?://|<script", html)


def test_fused_scores_use_the_stored_fusion_weights(run):
    fusion = json.loads((run / "fusion.json").read_text())
    weights, temperatures = fusion["weights"], fusion["temperatures"]
    scores = {path.stem: load_scores(path).probabilities for path in run.glob("scores/*.npz")}
    logits = sum(weights[name] / temperatures[name] * np.log(scores[name]) for name in weights)
    expected = softmax(logits, axis=1)
    assert scores["fused"] == pytest.approx(expected, abs=1e-5)
    assert max(weights.values()) - min(weights.values()) > 1e-4  # or any weights would pass


def test_clips_that_a_format_1_run_was_trained_on_are_excluded(run_copy):
    fused_path = run_copy.directory / "scores/fused.npz"
    trained_id, *expected_ids = load_scores(fused_path).ids
    (run_copy.directory / "seen_recordings.json").unlink()
    (run_copy.directory / "training_clips.json").write_text(json.dumps([trained_id]))
    metrics = evaluate_run(run_copy.directory, device="cpu")
    assert (metrics["test_clips"], metrics["test_clips_trained_on"]) == (5, 1)
    assert load_scores(fused_path).ids == expected_ids


def test_shards_with_different_extraction_settings_are_rejected(run_copy):
    config = run_copy.model_config
    config = replace(config, settings=replace(config.settings, dimensions=3))
    replace(run_copy, model_config=config).save([], [])
    with pytest.raises(JoloError, match="extracted with dimensions 2, not 3"):
        evaluate_run(run_copy.directory, device="cpu")


def test_the_report_lists_a_confusion_with_its_count_and_class_fraction(run_copy):
    classes, shards = run_copy.model_config.classes, Shards(run_copy.data)
    # Four clips of class 0, of which three are predicted as class 1.
    scores = Scores(shards.ids[:4], np.zeros(4, int), np.eye(len(classes))[[0, 1, 1, 1]])
    metrics = json.loads((run_copy.directory / "metrics.json").read_text())
    stream_scores = dict.fromkeys(run_copy.streams, scores)
    html = render_report(
        run_copy, shards, metrics, stream_scores, run_copy.load_fusion(), scores.labels, []
    )
    assert f'{classes[0]}<td class="text">{classes[1]}<td>3<td>75.0' in html
