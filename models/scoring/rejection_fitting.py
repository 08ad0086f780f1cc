"""Fitting of rejection thresholds to validation clips, which are all of known classes."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np

from models.scoring.fusion import Fusion, align_scores
from models.scoring.rejection import (
    Rejection,
    RejectionRule,
    compute_rejection_features,
    format_subset_key,
)
from models.scoring.scores import Scores
from models.stream_names import APPEARANCE

_REJECTED_FRACTION = 0.075  # of known actions
_NORMAL_TAIL_FRACTION = 0.05  # smaller, because the scores have a longer lower tail
_MIN_CLIP_COUNT = 4
_MIN_QUANTILE_CLIP_COUNT = 13  # with fewer, the quantile lies below the lowest score


def _fit_rule(features: np.ndarray) -> RejectionRule:
    from scipy.stats import t as student_t  # slow to import

    deviations, clip_count = features.std(axis=0), len(features)
    weights = np.divide(1, deviations, out=np.zeros(2), where=deviations > 1e-6)
    scores = features @ weights
    if clip_count >= _MIN_QUANTILE_CLIP_COUNT:
        threshold = np.quantile(scores, _REJECTED_FRACTION, method="weibull")
    else:  # the lower prediction bound of a normal sample
        factor = student_t.ppf(_NORMAL_TAIL_FRACTION, clip_count - 1) * (1 + 1 / clip_count) ** 0.5
        threshold = scores.mean() + factor * scores.std(ddof=1)
    return RejectionRule(tuple(weights.tolist()), float(threshold))


def fit_rejection(
    validation: Mapping[str, Scores],
    fusion: Fusion,
    prototypes: np.ndarray | None = None,
    validation_similarities: np.ndarray | None = None,
) -> Rejection:
    """Fit a rule for each subset of the streams, on the clips that have all of that subset.

    `validation_similarities` is in the order of the appearance stream's validation clips.
    """
    ids, _, probabilities = align_scores(validation)
    similarities, rules = np.zeros(len(ids)), {}
    if validation_similarities is not None and APPEARANCE in validation:
        similarities[np.searchsorted(ids, validation[APPEARANCE].ids)] = validation_similarities
    for stream_count in range(1, len(validation) + 1):
        for names in combinations(validation, stream_count):
            subset = {name: probabilities[name] for name in names}
            features = compute_rejection_features(
                fusion, subset, similarities if APPEARANCE in names else None
            )
            features = features[~np.isnan(features).any(axis=1)]
            if len(features) >= _MIN_CLIP_COUNT:
                rules[format_subset_key(names)] = _fit_rule(features)
    return Rejection(
        rules, None if prototypes is None else prototypes.astype(float).round(6).tolist()
    )
