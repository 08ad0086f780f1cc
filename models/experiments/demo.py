"""End-to-end demo on synthetic video: rendering, extraction, training and fusion."""

from importlib import resources
from pathlib import Path
from typing import Any

from models.evaluation.evaluate import evaluate_run
from models.training.train import TrainOptions, train_run
from pipeline.datasets import load_dataset
from pipeline.datasets.options import DatasetOptions
from pipeline.datasets.synthetic import write_dataset
from pipeline.errors import JoloError
from pipeline.extraction.driver import extract_dataset
from pipeline.extraction.local_executor import ExecutionOptions


def run_demo(output_directory: Path, device: str) -> dict[str, Any]:
    """Write `videos`, `shards` and `run` under `output_directory`, and return the metrics."""
    videos, shards, run = (output_directory / name for name in ("videos", "shards", "run"))
    write_dataset(videos)
    # The poses are nearly exact and the hands are small, which suits the paper's patches.
    dataset = load_dataset(
        "custom", DatasetOptions(videos, patch_scale=1, patch_smoothing=0, keep_mean_flow=False)
    )
    summary = extract_dataset(dataset, shards, modalities=["jfp"], options=ExecutionOptions(device))
    if summary.failures:
        raise JoloError(f"extraction failed for some demo clips; see {summary.failures_path}")
    recipe = str(resources.files(__package__).joinpath("demo.yaml"))
    train_run(shards, run, TrainOptions(("joint", "jfp"), recipe=recipe), device=device)
    return evaluate_run(run, device=device)
