import numpy as np
import pytest

from models.scoring.metrics import compute_metrics, compute_wilson_interval
from models.scoring.scores import Scores


def test_wilson_interval_matches_newcombe_1998():
    assert compute_wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_metrics_count_label_ranks_and_ignore_classes_without_clips():
    probabilities = np.tile(np.arange(6, 0, -1) / 21, (4, 1))  # class i has rank i + 1
    labels = np.array([0, 0, 4, 5])
    metrics = compute_metrics(Scores(list("abcd"), labels, probabilities), labels)
    assert (metrics["top1"], metrics["top5"], metrics["mean_class"]) == (0.5, 0.75, 1 / 3)


def test_a_test_clip_without_scores_is_an_error():
    scores = Scores(list("abc"), np.array([0, 0, 1]), np.eye(3)[[0, 0, 1]])
    metrics = compute_metrics(scores, np.array([0, 0, 1, 1, 2]))
    assert (metrics["top1"], metrics["top5"], metrics["mean_class"]) == (0.6, 0.6, 0.5)
    assert (metrics["clips"], metrics["lacking"]) == (3, 2)
    assert metrics["top1_interval"] == compute_wilson_interval(3, 5)
