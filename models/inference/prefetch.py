"""Prediction on one video in a new process: a fork extracts features while PyTorch is imported.

Each process imports only its own half, so the imports are inside the functions.
"""

import json
import sys
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from models.stream_names import APPEARANCE, STREAM_MODALITIES, parse_stream_name
from pipeline.errors import JoloError
from pipeline.features.types import Features
from pipeline.utils.forked_call import call_in_fork
from pipeline.utils.startup import freeze_imports

if TYPE_CHECKING:
    from models.inference.clip_classifier import ClipClassifier, Prediction

_MAX_RUN_BYTE_COUNT = 1 << 24  # of run.json, which is read before an archive's size is checked


def predict_with_prefetch(
    run: Path, video: Path, streams: Sequence[str], device: str, top: int, options: dict[str, Any]
) -> "tuple[ClipClassifier | None, list[Prediction]]":
    """Return the loaded run, and no predictions on a GPU or after any failure with `video`.

    `Recognizer` then repeats the extraction, and reports the failure.
    """
    if "torch" in sys.modules:  # no time to save, and its threads make a fork unsafe
        return None, []
    extract = partial(_extract_on_cpu, run, video, streams, device, options)
    with call_in_fork(extract) as receive_result:
        with freeze_imports():
            from models.inference.clip_classifier import ClipClassifier

            classifier = ClipClassifier(run, streams, device)
        if APPEARANCE in classifier.streams:
            classifier.encoder.warm_up()
        modalities, features = receive_result() or (None, Features())
    if modalities == classifier.modalities:
        with suppress(JoloError):
            return classifier, classifier.rank_classes(features, top)
    return classifier, []


def _extract_on_cpu(
    run: Path, video: Path, streams: Sequence[str], device: str, options: dict[str, Any]
) -> tuple[set[str], Features] | None:
    """Return the requested modalities and their features.

    `Run` imports PyTorch, so the default streams are the run's stream directories. Those include
    unfinished streams, so the caller must check the modalities.
    """
    with freeze_imports():
        from models.inference.sources import extract_clip_features, open_files
        from pipeline.config import FeatureConfig
        from pipeline.flow.devices import select_devices
        from pipeline.flow.solvers import build_solver
        from pipeline.utils.validation import parse_dataclass

    root = run if run.is_dir() else zipfile.Path(run)
    with (root / "run.json").open("rb") as file:
        content = json.loads(file.read(_MAX_RUN_BYTE_COUNT))
    settings = parse_dataclass(FeatureConfig, content["settings"])
    if select_devices(device, settings.flow).gpu_count:
        return None
    names = streams or [path.name for path in (root / "streams").iterdir()]
    modalities = {STREAM_MODALITIES[parse_stream_name(name)] for name in names}
    reader = open_files(settings, video, **options)
    if sys.stderr.isatty():
        reader.show_progress()
    solver = build_solver(settings.flow, settings.solver, None)
    return modalities, extract_clip_features(reader, modalities, solver)
