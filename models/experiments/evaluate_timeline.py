"""Evaluation of a run's timelines against the time ranges of an annotation file."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from models.inference.recognizer import Recognizer
from models.inference.timeline import UNKNOWN_LABEL, require_valid_window
from models.inference.timeline_metrics import FrameLabels, compute_timeline_metrics
from pipeline.datasets import load_dataset
from pipeline.datasets.options import DatasetOptions
from pipeline.datasets.types import Clip, ClipSources
from pipeline.errors import JoloError, NoPersonError
from pipeline.features.alignment import get_frame_slice
from pipeline.utils.terminal import print_table


def evaluate_timelines(
    run: Path, options: DatasetOptions, device: str, **window_options: Any
) -> dict[str, Any]:
    """Score the timeline of each video that `options.root` lists. Unannotated time is background.

    So is a predicted `unknown`, unless the annotations use that label.
    `window_options` are those of `Recognizer.timeline`.
    """
    window = window_options["window"]
    require_valid_window(window, window_options["stride"] or window / 2)
    recognizer, dataset = Recognizer(run, device=device), load_dataset("custom", options)
    if unknown := set(dataset.classes) - {*recognizer.classes, UNKNOWN_LABEL}:
        raise JoloError(
            f"{options.root}: the run was not trained on class {min(unknown)!r}. Label such "
            f"actions {UNKNOWN_LABEL!r}, or delete their rows"
        )
    clips_by_sources: dict[ClipSources, list[Clip]] = defaultdict(list)
    for clip in dataset.clips:
        clips_by_sources[clip.sources].append(clip)

    def label_videos() -> Iterator[tuple[FrameLabels, FrameLabels]]:
        for sources, clips in clips_by_sources.items():
            reader = recognizer.open_sources(sources, options.layout, options.pose_size)
            if sys.stderr.isatty():
                reader.show_progress()
            try:
                timestamps = reader.pose_timestamps
                segments = recognizer.timeline(reader, **window_options)
            except NoPersonError:  # a pose file with no detection
                timestamps, segments = reader.video.timestamps, []
            expected = _label_annotated_frames(clips, timestamps)
            actual = np.full(len(timestamps), None)
            for segment in segments:
                bounds = np.searchsorted(timestamps, [segment.start - 1e-3, segment.end - 1e-3])
                is_background = segment.label not in {*recognizer.classes, *dataset.classes}
                actual[slice(*bounds)] = None if is_background else segment.label
            yield expected, actual.tolist()

    return compute_timeline_metrics(label_videos())


def _label_annotated_frames(clips: Iterable[Clip], timestamps: np.ndarray) -> FrameLabels:
    labels = np.full(len(timestamps), None)
    for clip in clips:
        try:
            frames = get_frame_slice(clip.time_range, timestamps)
        except JoloError as error:
            raise JoloError(f"{clip.id}: {error}") from error
        if others := set(labels[frames]) - {None, clip.label}:
            raise JoloError(
                f"{clip.id}: its label {clip.label!r} overlaps a range labeled {min(others)!r}; "
                "expected one action at a time"
            )
        labels[frames] = clip.label
    return labels.tolist()


def print_timeline_metrics(metrics: dict[str, Any]) -> None:
    print_table([
        ("frames", metrics["frames"]),
        ("annotated segments", metrics["annotated_segments"]),
        ("predicted segments", metrics["predicted_segments"]),
        ("per-frame accuracy", f"{metrics['frame_accuracy']:.1%}"),
        *((f"segment F1 at IoU {iou}", f"{f1:.1%}") for iou, f1 in metrics["segment_f1"].items()),
    ])  # fmt: skip
