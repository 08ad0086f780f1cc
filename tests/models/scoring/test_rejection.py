import numpy as np
import pytest
import torch
from scipy.special import softmax

from models.scoring.fusion import Fusion
from models.scoring.predictor import Predictor
from models.scoring.rejection import compute_prototypes, compute_similarities
from models.scoring.rejection_fitting import fit_rejection
from models.scoring.scores import Scores

FUSION = Fusion({"joint": 0.2, "appearance": 0.8}, {"joint": 1, "appearance": 1})
NETWORKS = {"joint": torch.nn.Identity(), "appearance": lambda embeddings: embeddings[:, :2]}


def generate_inputs(rng, clip_count):
    """Two classes. An embedding's first two features are its logits."""
    labels = np.arange(clip_count) % 2
    return labels, {
        name: 6 * np.eye(size)[labels] + rng.normal(size=(clip_count, size))
        for name, size in (("joint", 2), ("appearance", 8))
    }


def fit_predictor(rng, clip_count, joint_clip_count=None):
    labels, inputs = generate_inputs(rng, clip_count)
    ids, counts = list(map(str, range(clip_count))), {"joint": joint_clip_count, "appearance": None}
    validation = {
        name: Scores(ids[:count], labels[:count], softmax(inputs[name][:count, :2], axis=1))
        for name, count in counts.items()
    }
    train_labels, train_inputs = generate_inputs(rng, 100)
    prototypes = compute_prototypes(train_inputs["appearance"], train_labels)
    similarities = compute_similarities(inputs["appearance"], prototypes)
    rejection = fit_rejection(validation, FUSION, prototypes, similarities)
    return Predictor(NETWORKS, torch.device("cpu"), FUSION, rejection)


def compute_rejected_fraction(predictor, inputs, streams=NETWORKS):
    return predictor.predict_open_set({n: torch.from_numpy(inputs[n]) for n in streams})[1].mean()


@pytest.mark.parametrize("clip_count", [5, 20, 200])
@pytest.mark.parametrize("streams", [["joint"], ["appearance"], ["joint", "appearance"]])
def test_each_subset_of_streams_keeps_about_90_to_95_percent_of_known_actions(clip_count, streams):
    rng = np.random.default_rng(0)
    inputs = generate_inputs(rng, 1000)[1]
    fractions = [
        compute_rejected_fraction(fit_predictor(rng, clip_count), inputs, streams)
        for _ in range(200)
    ]
    assert 0.04 < np.mean(fractions) < 0.105


def test_a_confident_prediction_is_rejected_if_its_embedding_is_far_from_every_class():
    rng = np.random.default_rng(0)
    predictor, inputs = fit_predictor(rng, 100), generate_inputs(rng, 100)[1]
    inputs["appearance"][:, 5] += 10  # does not change a logit
    assert compute_rejected_fraction(predictor, inputs) > 0.95


def test_streams_with_too_few_validation_clips_reject_nothing():
    predictor = fit_predictor(np.random.default_rng(0), 50, joint_clip_count=3)
    inputs = {"joint": np.zeros((1, 2)), "appearance": np.zeros((1, 8))}
    assert compute_rejected_fraction(predictor, inputs, ["joint"]) == 0
    assert compute_rejected_fraction(predictor, inputs, ["appearance"]) == 1


def test_a_predictor_without_thresholds_rejects_nothing():
    predictor = Predictor(NETWORKS, torch.device("cpu"))
    probabilities, is_unknown = predictor.predict_open_set({"joint": torch.zeros(1, 2)})
    assert (probabilities.tolist(), is_unknown.tolist()) == ([[0.5, 0.5]], [False])
