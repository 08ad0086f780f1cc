"""Rejection of actions that belong to none of a run's classes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from models.scoring.fusion import Fusion, compute_log_probabilities


@dataclass(frozen=True)
class RejectionRule:
    """A clip is unknown if the weighted sum of its two features is below `threshold`."""

    feature_weights: tuple[float, float]
    threshold: float


@dataclass(frozen=True)
class Rejection:
    rules: dict[str, RejectionRule]  # by `format_subset_key`, for each subset of the streams
    prototypes: list[list[float]] | None = None  # (classes, features), of appearance embeddings

    def compute_margins(
        self, fusion: Fusion, probabilities: Mapping[str, np.ndarray], embeddings: np.ndarray | None
    ) -> np.ndarray:
        """Return (clips,), negative for unknown clips, and infinite if the streams have no rule."""
        similarities = None
        if self.prototypes and embeddings is not None:
            similarities = compute_similarities(embeddings, np.array(self.prototypes))
        features = compute_rejection_features(fusion, probabilities, similarities)
        if rule := self.rules.get(format_subset_key(probabilities)):
            return features @ rule.feature_weights - rule.threshold
        return np.full(len(features), np.inf)


def format_subset_key(streams: Iterable[str]) -> str:
    return "+".join(sorted(streams))


def _normalize_rows(array: np.ndarray) -> np.ndarray:
    return array / (np.linalg.norm(array, axis=1, keepdims=True) + 1e-12)


def compute_prototypes(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the mean direction of each class that occurs in `labels`."""
    directions = _normalize_rows(embeddings)
    return _normalize_rows(
        np.array([directions[labels == i].mean(axis=0) for i in np.unique(labels)])
    )


def compute_similarities(embeddings: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
    """Return each clip's cosine similarity to its nearest prototype."""
    return (_normalize_rows(embeddings) @ prototypes.T).max(axis=1)


def compute_rejection_features(
    fusion: Fusion, probabilities: Mapping[str, np.ndarray], similarities: np.ndarray | None
) -> np.ndarray:
    """Return (clips, 2): the maximum fused logit less their mean, and the similarity or 0."""
    temperatures = fusion.temperatures or dict.fromkeys(probabilities, 1)
    terms = [
        fusion.weights[name] / temperatures[name] * compute_log_probabilities(values)
        for name, values in probabilities.items()
    ]
    logits = np.sum(terms, axis=0)
    similarities = np.zeros(len(logits)) if similarities is None else similarities
    return np.column_stack([logits.max(axis=1) - logits.mean(axis=1), similarities])
