"""Fitting of fusion weights and temperatures to validation scores."""

from collections.abc import Mapping

import numpy as np

from models.scoring.fusion import Fusion, align_scores, compute_log_probabilities
from models.scoring.scores import Scores

# Both priors shrink the weights toward uniform: the validation subset may have one subject, and the
# best stream varies by subject.
_MIXTURE_PSEUDOCOUNT = 10  # Dirichlet, per stream
_WEIGHT_PRIOR_DEVIATION = 0.3  # Gaussian
_LOG_TEMPERATURE_PRIOR_DEVIATION = 1.0
_MIN_WEIGHT = 1e-3  # positive, for clips that have no other stream
_EM_ITERATION_COUNT = 200


def _select_common_clips(validation: Mapping[str, Scores]) -> tuple[np.ndarray, np.ndarray]:
    """Return (streams, clips, classes) probabilities of the clips in every stream, and labels."""
    _, labels, by_stream = align_scores(validation)
    probabilities = np.array(list(by_stream.values()))
    is_common = ~np.isnan(probabilities).any(axis=(0, 2))
    return probabilities[:, is_common], labels[is_common]


def fit_mixture_fusion(validation: Mapping[str, Scores]) -> Fusion | None:
    """Minimize the log-loss of a mean of probabilities. Return None if no clip has every stream."""
    probabilities, labels = _select_common_clips(validation)
    if not len(labels):
        return None
    likelihoods = probabilities[:, np.arange(len(labels)), labels].T + 1e-9
    weights = np.full(len(validation), 1 / len(validation))
    for _ in range(_EM_ITERATION_COUNT):  # expectation-maximization; the loss is convex
        posteriors = likelihoods * weights / (likelihoods @ weights)[:, None]
        weights = posteriors.sum(axis=0) + _MIXTURE_PSEUDOCOUNT
        weights /= weights.sum()
    return Fusion(dict(zip(validation, weights.tolist(), strict=True)))


def _compute_log_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    """Sum over clips. The labels are smoothed by half an error, so that the optimum is finite."""
    from scipy.special import log_softmax

    losses, smoothing = -log_softmax(logits, axis=1), 0.5 / (len(labels) + 1)
    label_losses = losses[np.arange(len(labels)), labels]
    return float(((1 - smoothing) * label_losses + smoothing * losses.mean(axis=1)).sum())


def _fit_temperature(scores: Scores) -> float:
    from scipy.optimize import minimize_scalar  # slow to import

    logits = compute_log_probabilities(scores.probabilities)

    def compute_loss(log_temperature: float) -> float:
        penalty = (log_temperature / _LOG_TEMPERATURE_PRIOR_DEVIATION) ** 2 / 2
        return _compute_log_loss(logits / np.exp(log_temperature), scores.labels) + penalty

    return float(np.exp(minimize_scalar(compute_loss, bounds=(-4, 4)).x))


def fit_calibrated_fusion(validation: Mapping[str, Scores]) -> Fusion | None:
    """Calibrate each stream, then minimize the log-loss of a weighted sum of log-probabilities."""
    from scipy.optimize import minimize

    probabilities, labels = _select_common_clips(validation)
    if not len(labels):
        return None
    temperatures = {name: _fit_temperature(scores) for name, scores in validation.items()}
    logits = compute_log_probabilities(probabilities).transpose(1, 2, 0) / [*temperatures.values()]
    # The prior lies between a mean, for identical streams, and a sum, for independent ones.
    prior = np.full(len(validation), len(validation) ** -0.75)

    def compute_loss(weights: np.ndarray) -> float:
        penalty = (((weights - prior) / _WEIGHT_PRIOR_DEVIATION) ** 2).sum() / 2
        return _compute_log_loss(logits @ weights, labels) + penalty

    weights = minimize(compute_loss, prior, bounds=[(_MIN_WEIGHT, None)] * len(prior)).x
    return Fusion(dict(zip(validation, weights.tolist(), strict=True)), temperatures)


FUSION_FITTERS = {"fitted": fit_mixture_fusion, "calibrated": fit_calibrated_fusion}
