"""Per-frame accuracy and segment F1, as action segmentation reports them (Lea et al. 2017)."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

IOU_THRESHOLDS = (0.1, 0.25, 0.5)
FrameLabels = Sequence[Hashable]  # one per frame; None is the background


class _Interval(NamedTuple):
    label: Hashable
    start: int
    stop: int


def _list_intervals(labels: FrameLabels) -> list[_Interval]:
    intervals, stop = [], 0
    for label, frames in groupby(labels):
        start, stop = stop, stop + len(list(frames))
        if label is not None:
            intervals.append(_Interval(label, start, stop))
    return intervals


def _compute_iou(first: _Interval, second: _Interval) -> float:
    overlap = min(first.stop, second.stop) - max(first.start, second.start)
    union = max(first.stop, second.stop) - min(first.start, second.start)
    return overlap / union if first.label == second.label else 0


def compute_timeline_metrics(videos: Iterable[tuple[FrameLabels, FrameLabels]]) -> dict[str, Any]:
    """Pool each video's (annotated, predicted) labels. The background counts in accuracy only.

    A predicted segment matches the annotated one that it overlaps most, and each matches once.
    """
    frame_count = correct_count = annotated_count = predicted_count = 0
    match_ious: list[float] = []
    for expected, actual in videos:
        frame_count += len(expected)
        correct_count += sum(a == b for a, b in zip(expected, actual, strict=True))
        annotated, predicted = _list_intervals(expected), _list_intervals(actual)
        annotated_count += len(annotated)
        predicted_count += len(predicted)
        best_ious: dict[_Interval, float] = {}
        for interval in predicted if annotated else ():
            ious = [_compute_iou(interval, other) for other in annotated]
            match = annotated[ious.index(max(ious))]
            best_ious[match] = max(best_ious.get(match, 0), *ious)
        match_ious += best_ious.values()
    segment_count = max(annotated_count + predicted_count, 1)
    return {
        "frames": frame_count,
        "frame_accuracy": correct_count / frame_count,
        "annotated_segments": annotated_count,
        "predicted_segments": predicted_count,
        "segment_f1": {
            str(threshold): 2 * sum(iou >= threshold for iou in match_ious) / segment_count
            for threshold in IOU_THRESHOLDS
        },
    }
