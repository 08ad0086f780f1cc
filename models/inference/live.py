"""Prediction on a live source: JSON events, and optionally an annotated window or video."""

import json
import signal
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from models.inference.online import OnlineRecognizer
from pipeline.errors import JoloError
from pipeline.video.encoder import get_container_format, write_timed_frames
from pipeline.video.live import LiveSource
from pipeline.visualization.drawing import Canvas
from pipeline.visualization.window import FrameWindow

_NOMINAL_FPS = 30  # of the rendered video, whose frames keep their own times


def _print_event(event: str, record: Any) -> None:
    print(json.dumps({"event": event, **asdict(record)}), flush=True)


def predict_live(
    run: Path, source_name: str, render_path: Path | None, show: bool, **options: Any
) -> None:
    """Run until the source ends or a signal stops it. `options` are those of OnlineRecognizer."""
    if render_path:
        get_container_format(render_path)  # validates the suffix
    source = LiveSource(source_name)
    window = FrameWindow(on_close=source.stop) if show else None
    recognizer = OnlineRecognizer(
        run,
        on_segment=partial(_print_event, "segment"),
        on_label=partial(_print_event, "label"),
        **options,
    )
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: source.stop())
    errors = []

    def annotate_frames() -> Iterator[tuple[float, np.ndarray]]:
        try:
            for frame, size, time in source:
                tracks = recognizer.process_decoded_frame(frame, size, time)
                if render_path or show:
                    canvas = Canvas(frame.to_rgb_array())
                    for track in tracks:
                        caption = f"#{track.track_id}" + (
                            f" {track.label} {track.score:.0%}" if track.label else ""
                        )
                        canvas.draw_skeleton(
                            track.keypoints[:, :2], recognizer.layout, track.track_id, caption
                        )
                    if window:
                        window.show_image(canvas.image)
                    yield time, np.asarray(canvas.image)
        except JoloError as error:  # raised after the video is complete
            errors.append(error)

    if render_path:
        write_timed_frames(render_path, annotate_frames(), _NOMINAL_FPS)
    else:
        deque(annotate_frames(), maxlen=0)
    recognizer.finish()
    if source.dropped_count:
        print(f"{source.name}: dropped {source.dropped_count:,} frames to keep up", file=sys.stderr)
    for error in errors:
        raise error
