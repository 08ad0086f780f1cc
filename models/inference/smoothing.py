"""Causal smoothing of one person's labels over successive windows."""

from collections.abc import Sequence

import numpy as np

from models.inference.timeline import UNKNOWN_LABEL

_HYSTERESIS_RATIO = 0.1


class LabelSmoother:
    """Keeps a class until two successive windows agree on another result.

    It is also dropped if its score is below `_HYSTERESIS_RATIO` times the best score or the
    threshold, so a confident change of class is not delayed.
    """

    def __init__(self, classes: Sequence[str], threshold: float, is_enabled: bool = True) -> None:
        self._classes, self._threshold, self._is_enabled = classes, threshold, is_enabled
        self._class_index: int | None = None
        self._previous_label: str | None = None  # before smoothing

    def select_label(self, probabilities: np.ndarray, is_unknown: bool) -> tuple[str | None, float]:
        """Return the next window's label, which is None under the threshold, and its score."""
        index, score = int(probabilities.argmax()), float(probabilities.max())
        is_accepted = score >= self._threshold and not is_unknown
        label = self._classes[index] if is_accepted else UNKNOWN_LABEL if is_unknown else None
        is_confirmed, self._previous_label = label == self._previous_label, label
        if self._is_enabled and self._class_index is not None and not is_confirmed:
            current_score = float(probabilities[self._class_index])
            if current_score >= _HYSTERESIS_RATIO * max(score, self._threshold):
                return self._classes[self._class_index], current_score
        self._class_index = index if is_accepted else None
        return label, score
