"""Labels for the overlapping windows of one video, from a file or a live source."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from models.inference.clip_classifier import ClipClassifier
from models.inference.smoothing import LabelSmoother
from models.inference.sources import select_modalities
from models.inference.timeline import TimeWindow, WindowPrediction
from pipeline.errors import JoloError, NoPersonError
from pipeline.features.source_reader import SourceReader
from pipeline.features.window_features import WindowExtractor, WindowFeatures
from pipeline.shards.format import decode_stored_array


@dataclass
class _History:
    """What the next window of a person, or of the scene, takes from the earlier ones."""

    smoother: LabelSmoother
    embeddings: list[tuple[float, np.ndarray]] = field(default_factory=list)  # with timestamps
    start: float = 0  # of the latest window

    def average_embeddings(self) -> np.ndarray | None:
        """Return the latest window's mean. Older embeddings are dropped, unless it has none."""
        entries = self.embeddings
        entries[:-1] = [entry for entry in entries[:-1] if entry[0] >= self.start - 1e-3]
        return np.mean([embedding for _, embedding in entries], axis=0) if entries else None


class WindowLabeler:
    """Takes windows in order of their start, in any number of calls."""

    def __init__(
        self,
        classifier: ClipClassifier,
        window: float,
        stride: float,
        threshold: float,
        smooth: bool,
    ) -> None:
        if not 0 <= threshold <= 1:
            raise JoloError(f"threshold is {threshold}; expected a probability in [0, 1]")
        self._classifier, self._threshold, self._smooth = classifier, threshold, smooth
        self._extractor = WindowExtractor(classifier.solver, stride / window)
        self._max_gap = max(window, 1.5 * stride)  # between the starts of one history's windows
        self._histories: dict[tuple[int, ...] | None, _History] = {}  # by track ids

    def label_windows(
        self, reader: SourceReader, windows: Sequence[TimeWindow]
    ) -> Iterator[WindowPrediction]:
        """Yield the label and score of each window that has a usable person."""
        classifier, time_ranges = self._classifier, [window.time_range for window in windows]
        results = self._extractor.extract_windows(
            reader, time_ranges, select_modalities(reader, classifier.modalities)
        )
        pairs = zip(windows, results, strict=True)
        for _, group in groupby(pairs, key=lambda pair: pair[0].time_range.start):
            group_windows, group_results = zip(*group, strict=True)
            histories = list(map(self._get_history, group_windows))
            self._embed_scenes(group_results, histories)
            for window, result, history in zip(
                group_windows, group_results, histories, strict=True
            ):
                try:
                    inputs = classifier.prepare_inputs(
                        result.features, history.average_embeddings()
                    )
                except NoPersonError:
                    continue
                yield window, *history.smoother.select_label(*classifier.classify_inputs(inputs))

    def _get_history(self, window: TimeWindow) -> _History:
        key, start = window.time_range.track_ids, window.time_range.start
        oldest_start = start - self._max_gap - 1e-3
        self._histories = {k: h for k, h in self._histories.items() if h.start > oldest_start}
        if key not in self._histories:
            self._histories[key] = _History(
                LabelSmoother(self._classifier.classes, self._threshold, self._smooth)
            )
        self._histories[key].start = start
        return self._histories[key]

    def _embed_scenes(self, results: Sequence[WindowFeatures], histories: list[_History]) -> None:
        """Embed all persons in one batch, since reading the weights dominates a small one."""
        for count in {len(result.scene_timestamps) for result in results}:
            pairs = [
                (result, history)
                for result, history in zip(results, histories, strict=True)
                if len(result.scene_timestamps) == count and "frames" in result.features.arrays
            ]
            clips = [decode_stored_array("frames", r.features.arrays["frames"]) for r, _ in pairs]
            embeddings = self._classifier.encoder.embed_frames(clips) if clips else ()
            for (result, history), rows in zip(pairs, embeddings, strict=True):
                history.embeddings += zip(result.scene_timestamps, rows, strict=True)
