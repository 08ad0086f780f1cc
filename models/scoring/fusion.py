"""Late fusion of the streams' probabilities."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from models.scoring.scores import Scores
from models.stream_names import STREAM_MODALITIES


@dataclass(frozen=True)
class Fusion:
    """A weighted mean of probabilities or, with `temperatures`, a sum of log-probabilities."""

    weights: dict[str, float]
    temperatures: dict[str, float] | None = None

    def select_streams(self, names: Sequence[str]) -> "Fusion":
        return Fusion({name: self.weights[name] for name in names}, self.temperatures)

    def compute_gains(self, is_present: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return each stream's factor, given a mask by stream of the clips that have it."""
        weights = np.array([self.weights[name] * mask for name, mask in is_present.items()], float)
        weight_sums = weights.sum(axis=0)
        if self.temperatures is None:
            return weights / weight_sums
        # A stream that scores a clip alone gives its calibrated scores, however small its weight.
        is_partial = weight_sums < sum(self.weights.values()) - 1e-9
        weights /= np.where(is_partial, np.minimum(weight_sums, 1), 1)
        return weights / [[self.temperatures[name]] for name in is_present]

    def combine(self, probabilities: Mapping[str, np.ndarray]) -> np.ndarray:
        """Fuse (clips, classes) arrays by stream. A row of NaN is a clip that lacks the stream."""
        terms = np.array(list(probabilities.values()), float)
        is_present = dict(zip(probabilities, ~np.isnan(terms[..., 0]), strict=True))
        gains = self.compute_gains(is_present)[..., None]
        if self.temperatures is None:
            return (gains * np.nan_to_num(terms)).sum(axis=0).astype(np.float32)
        logits = (gains * np.nan_to_num(compute_log_probabilities(terms))).sum(axis=0)
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        return (exponentials / exponentials.sum(axis=1, keepdims=True)).astype(np.float32)


def compute_log_probabilities(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.astype(float) + 1e-30)


def create_equal_fusion(streams: Sequence[str]) -> Fusion:
    return Fusion(dict.fromkeys(streams, 1 / len(streams)))


def create_branch_fusion(streams: Sequence[str]) -> Fusion:
    """Weight modalities equally, as in the paper. The skeleton streams divide one weight."""
    modalities = [STREAM_MODALITIES[name] for name in streams]
    counts = {name: modalities.count(STREAM_MODALITIES[name]) for name in streams}
    return Fusion({name: 1 / len(set(modalities)) / count for name, count in counts.items()})


def align_scores(
    scores: Mapping[str, Scores],
) -> tuple[list[str], np.ndarray, dict[str, np.ndarray]]:
    """Join by clip id into (ids, labels, probabilities), NaN where a stream lacks a clip."""
    ids = sorted({clip_id for stream_scores in scores.values() for clip_id in stream_scores.ids})
    rows = {clip_id: row for row, clip_id in enumerate(ids)}
    labels, probabilities = np.zeros(len(ids), np.int64), {}
    for name, stream_scores in scores.items():
        row_indices = [rows[clip_id] for clip_id in stream_scores.ids]
        labels[row_indices] = stream_scores.labels
        probabilities[name] = np.full((len(ids), stream_scores.probabilities.shape[1]), np.nan)
        probabilities[name][row_indices] = stream_scores.probabilities
    return ids, labels, probabilities


def fuse_scores(scores: Mapping[str, Scores], fusion: Fusion) -> Scores:
    ids, labels, probabilities = align_scores({name: scores[name] for name in fusion.weights})
    return Scores(ids, labels, fusion.combine(probabilities))
