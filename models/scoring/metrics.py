"""Accuracy metrics, as fractions."""

from typing import Any

import numpy as np

from models.scoring.scores import Scores


def compute_wilson_interval(correct_count: int, clip_count: int) -> tuple[float, float]:
    """Return the 95 % confidence interval of an accuracy, treating clips as independent."""
    from scipy.stats import binomtest  # slow to import

    low, high = binomtest(correct_count, clip_count).proportion_ci(method="wilson")
    return float(low), float(high)


def compute_confusion_matrix(scores: Scores) -> np.ndarray:
    """Return clip counts by (true class, predicted class)."""
    class_count = scores.probabilities.shape[1]
    flat_indices = scores.labels * class_count + scores.probabilities.argmax(axis=1)
    return np.bincount(flat_indices, minlength=class_count**2).reshape(class_count, class_count)


def compute_class_accuracies(scores: Scores, test_labels: np.ndarray) -> np.ndarray:
    """Return each class's accuracy over `test_labels`, or NaN if it has no clips."""
    correct_counts = compute_confusion_matrix(scores).diagonal()
    with np.errstate(invalid="ignore"):
        return correct_counts / np.bincount(test_labels, minlength=len(correct_counts))


def compute_metrics(scores: Scores, test_labels: np.ndarray) -> dict[str, Any]:
    """`test_labels` has every test clip's label. A clip that is not in `scores` is an error.

    The metrics are None if there are no test clips.
    """
    clip_count = len(test_labels)
    counts = {"clips": len(scores.ids), "lacking": clip_count - len(scores.ids)}
    if not clip_count:
        return counts | dict.fromkeys(("top1", "top1_interval", "top5", "mean_class"))
    correct_count = int(scores.correct_mask.sum())
    top5_labels = np.argsort(-scores.probabilities, axis=1, kind="stable")[:, :5]
    return counts | {
        "top1": correct_count / clip_count,
        "top1_interval": compute_wilson_interval(correct_count, clip_count),
        "top5": int((top5_labels == scores.labels[:, None]).sum()) / clip_count,
        "mean_class": float(np.nanmean(compute_class_accuracies(scores, test_labels))),
    }
