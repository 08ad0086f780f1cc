import numpy as np
import pytest
from scipy.special import softmax

from models.scoring.fusion import Fusion, create_branch_fusion, fuse_scores
from models.scoring.fusion_fitting import fit_calibrated_fusion, fit_mixture_fusion
from models.scoring.metrics import compute_metrics
from models.scoring.scores import Scores


def create_scores(ids, probabilities):
    return Scores(ids, np.zeros(len(ids), int), np.array(probabilities, np.float32))


def test_fitted_weights_recover_the_generating_mixture():
    ids = list(map(str, range(1000)))
    joint = create_scores(ids, [(1, 0)] * 800 + [(0, 1)] * 200)
    flow = create_scores(ids[::-1], [(1, 0)] * 200 + [(0, 1)] * 800)
    weights = fit_mixture_fusion({"joint": joint, "jfp": flow}).weights
    assert weights == pytest.approx({"joint": 0.8, "jfp": 0.2}, abs=0.01)


def test_streams_are_joined_by_id_and_a_clip_may_be_missing_from_one():
    joint, flow = create_scores(["a", "b"], [(1, 0), (0.6, 0.4)]), create_scores(["b"], [(0, 1)])
    fused = fuse_scores({"joint": joint, "jfp": flow}, Fusion({"joint": 0.5, "jfp": 0.5}))
    assert fused.probabilities == pytest.approx(np.array([(1, 0), (0.3, 0.7)]))
    metrics = compute_metrics(fused, fused.labels)
    del metrics["top1_interval"]
    assert metrics == {"clips": 2, "lacking": 0, "top1": 0.5, "top5": 1, "mean_class": 0.5}


def test_branch_weights_are_equal_per_modality():
    weights = create_branch_fusion(["joint", "bone", "jfp"]).weights
    assert weights == {"joint": 0.25, "bone": 0.25, "jfp": 0.5}


def test_a_small_validation_subset_keeps_the_weights_near_uniform():
    joint, flow = create_scores(["a", "b"], [(1, 0)] * 2), create_scores(["a", "b"], [(0, 1)] * 2)
    assert 0.5 < fit_mixture_fusion({"joint": joint, "jfp": flow}).weights["joint"] < 0.6


def test_log_fusion_multiplies_probabilities_and_a_lone_stream_keeps_its_calibration():
    joint, flow = create_scores(["a", "b"], [(0.9, 0.1)] * 2), create_scores(["b"], [(0.2, 0.8)])
    fusion = Fusion({"joint": 0.5, "jfp": 2}, temperatures={"joint": 0.5, "jfp": 2})
    fused = fuse_scores({"joint": joint, "jfp": flow}, fusion).probabilities
    assert fused[:, 0] == pytest.approx([0.81 / 0.82, 0.18 / 0.26])


def test_calibration_recovers_the_posterior_and_ignores_an_uninformative_stream():
    rng = np.random.default_rng(0)
    labels, ids = rng.integers(5, size=3000), list(map(str, range(3000)))
    # With unit Gaussian noise around one-hot means, an observation is its own log-likelihood.
    first, second = np.eye(5)[labels] + rng.standard_normal((2, 3000, 5))
    logits = {"joint": 3 * first, "jfp": second / 2, "rgb": 4 * rng.standard_normal((3000, 5))}
    scores = {name: Scores(ids, labels, softmax(x, axis=1)) for name, x in logits.items()}
    fusion = fit_calibrated_fusion(scores)
    assert [fusion.temperatures[name] for name in ("joint", "jfp")] == pytest.approx([3, 0.5], 0.1)
    fused = fusion.combine({name: stream.probabilities for name, stream in scores.items()})
    assert np.abs(fused - softmax(first + second, axis=1)).mean() < 0.015
