"""Evaluation of a run on a labeled directory that it was not extracted from."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from models.evaluation.evaluate import evaluate_external_shards
from models.run import Run
from models.stream_names import STREAM_MODALITIES
from pipeline.config import SKELETON
from pipeline.datasets import load_dataset
from pipeline.datasets.options import DatasetOptions
from pipeline.errors import JoloError
from pipeline.extraction.driver import extract_dataset
from pipeline.extraction.local_executor import ExecutionOptions
from pipeline.shards.reader import Shards
from pipeline.utils.digests import hash_values


def evaluate_directory(
    run_directory: Path, options: DatasetOptions, device: str
) -> tuple[dict[str, Any], Path]:
    """Score every clip under `options.root`. Return the metrics and their directory."""
    run = Run.open(run_directory)
    settings, root = run.model_config.settings, Path(os.path.abspath(options.root))
    if settings.anchor_poses or settings.depth_as_grey:
        raise JoloError(
            f"{run_directory}: needs {settings.dataset}'s depth or anchor files, which --root "
            "cannot list. Run `extract`, and pass its shards with --data"
        )
    if settings.pose_size and not options.pose_size:
        width, height = settings.pose_size
        raise JoloError(
            f"the run's pose size is {width}x{height}. Pass that of {root} with --pose-size"
        )
    layout = options.layout or settings.layout
    dataset = load_dataset("custom", replace(options, layout=layout, estimator=settings.estimator))
    if unknown := set(dataset.classes) - set(run.model_config.classes):
        raise JoloError(f"{root}: the run was not trained on class {min(unknown)!r}")
    settings = replace(settings, pose_size=options.pose_size, fps=options.fps or settings.fps)
    clips = [replace(clip, splits="default=test") for clip in dataset.clips]
    modalities = sorted({STREAM_MODALITIES[name] for name in run.require_streams()} - {SKELETON})
    directory = run.directory / "evaluations" / f"{root.stem}-{hash_values(root, settings):016x}"
    summary = extract_dataset(
        replace(dataset, settings=settings, clips=clips, default_modalities=()),
        directory / "shards",
        modalities=modalities,
        options=ExecutionOptions(device),
        prune=True,
    )
    print(*dataset.notes, f"{root}: {summary.describe(pruned=True)}", sep="\n", file=sys.stderr)
    metrics = evaluate_external_shards(run, Shards(directory / "shards"), directory, device)
    return metrics, directory
