"""The `predict` command: selection of live, timeline or whole-video prediction, and its output."""

import json
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import click

from models.inference.prefetch import predict_with_prefetch
from pipeline.errors import JoloError
from pipeline.utils.files import format_csv
from pipeline.utils.startup import freeze_imports
from pipeline.utils.terminal import print_table

_SEGMENT_COLUMNS = "video start end person label score left top right bottom".split()
_WINDOW_OPTION_NAMES = ("window", "stride", "threshold", "smooth")


def predict_sources(
    run: Path,
    sources: Sequence[str],
    *,
    as_json: bool,
    top: int,
    per_person: bool,
    render: Path | None,
    show: bool,
    max_persons: int,
    streams: Sequence[str],
    device: str,
    **options: Any,
) -> bool:
    """Return whether every source was labeled.

    `options` are the window options and those of `Recognizer.open`.
    """
    window_options = {k: v for k in _WINDOW_OPTION_NAMES if (v := options.pop(k)) is not None}
    if any(map(_is_live_source, sources)):
        if len(sources) > 1 or any(options.values()):
            raise click.UsageError("a live source takes no other source, and no pose options")
        with freeze_imports():
            from models.inference.live import predict_live

        window_options |= {"max_persons": max_persons, "streams": streams, "device": device}
        predict_live(run, sources[0], render, show, **window_options)
        return True
    is_timeline, poses = "window" in window_options, options["poses"]
    if show:
        raise click.UsageError("--show takes a live source. Use --render for a file")
    if not is_timeline and ("stride" in window_options or per_person):
        raise click.UsageError("--stride and --per-person need --window")
    if len(sources) > 1 and (render or (poses and poses.is_file() and poses.suffix != ".pkl")):
        raise click.UsageError("--render, and --poses with one file, take one video")
    videos, classifier = list(map(Path, sources)), None
    if not is_timeline and not render:
        classifier, predictions = predict_with_prefetch(
            run, videos[0], streams, device, top, options
        )
        if predictions:
            _print_results(videos.pop(0), predictions, is_timeline, as_json)
        if not videos:
            return True
    with freeze_imports():
        from models.inference.recognizer import Recognizer
        from models.inference.render import render_video, require_renderable
        from models.inference.timeline import Segment

    recognizer, has_failed = Recognizer(classifier or run, streams=streams, device=device), False
    if is_timeline and not as_json:
        click.echo(format_csv([_SEGMENT_COLUMNS]), nl=False)
    for video in videos:
        try:
            reader = recognizer.open(video, **options)
            if render:
                require_renderable(reader, render)
            if sys.stderr.isatty():
                reader.show_progress()
            results: Any
            if is_timeline:
                results = recognizer.timeline(reader, per_person=per_person, **window_options)
                segments = results
            else:
                results = recognizer.predict(reader, top=top)
                segments = [Segment(0, math.inf, None, *astuple(results[0]))]
            _print_results(video, results, is_timeline, as_json)
            if render:
                render_video(reader, segments, render)
        except JoloError as error:
            has_failed = True
            prefix = "" if str(video) in str(error) else f"{video}: "
            click.echo(f"Error: {prefix}{error}", err=True)
    return not has_failed


def _is_live_source(source: str) -> bool:
    is_camera = source.startswith(("/dev/video", "/dev/v4l/")) or (
        source.isdecimal() and not os.path.exists(source)
    )
    return is_camera or source == "-" or "://" in source


def _print_results(video: Path, results: Sequence[Any], is_timeline: bool, as_json: bool) -> None:
    if as_json:
        key = "segments" if is_timeline else "predictions"
        click.echo(json.dumps({"video": str(video), key: [asdict(result) for result in results]}))
    elif is_timeline:
        rows = (
            [str(video), *astuple(s)[:4], round(s.score, 4), *(s.box or [""] * 4)] for s in results
        )
        click.echo(format_csv(rows), nl=False)
    else:
        click.echo(video)
        print_table([("", f"{result.score:6.1%}", result.label) for result in results])
