"""Grouped cross-validation inside the training subset of a run's split."""

import json
from dataclasses import replace

import numpy as np

from models.data.loader import read_labels
from models.data.splits import format_fold_name, read_split
from models.devices import is_first_rank
from models.evaluation.evaluate import evaluate_run
from models.run import Run
from models.scoring.metrics import compute_metrics
from models.scoring.scores import concatenate_scores, load_scores, save_scores
from models.training.train import TrainOptions, train_run
from pipeline.errors import JoloError
from pipeline.shards.overlap import find_overlapping_ids
from pipeline.shards.reader import Shards
from pipeline.utils.files import write_atomically


def cross_validate(
    run: Run, options: TrainOptions, fold_count: int, device: str, worker_count: int | None
) -> None:
    """Train a run per fold under `run`, and write the metrics of their pooled predictions."""
    shards, folds, fold_metrics = Shards(run.data), [], []
    ids: list[str] = []
    for index in range(fold_count):
        split = format_fold_name(run.split, index, fold_count)
        directory = run.directory / "folds" / f"{index + 1}of{fold_count}"
        fold_options = replace(options, split=split, backbone=run.model_config.backbone)
        folds.append(
            train_run(run.data, directory, fold_options, device=device, worker_count=worker_count)
        )
        if is_first_rank():
            fold_metrics.append(evaluate_run(directory, device=device))
            test_ids = read_split(shards, split, holdout_fraction=0).test_ids
            ids += set(test_ids) - find_overlapping_ids(
                shards, test_ids, folds[-1].load_seen_spans(shards)
            )
            if not fold_metrics[-1]["test_clips"]:
                raise JoloError(f"{split}: --init has trained on all of its clips. Remove --folds")
    if not is_first_rank():
        return
    labels = read_labels(shards, ids, run.model_config.classes)
    scores = {
        name: concatenate_scores(
            [load_scores(f.directory / "scores" / f"{name}.npz") for f in folds]
        )
        for name in (*folds[0].streams, "fused")
    }
    accuracies = [metrics["fused"]["top1"] for metrics in fold_metrics]
    result = {
        "weight_digests": run.hash_weights(),
        "fold_top1": accuracies,
        "fold_deviation": float(np.std(accuracies, ddof=1)),
        "streams": {name: compute_metrics(scores[name], labels) for name in scores},
    }
    save_scores(run.directory / "folds" / "scores.npz", scores["fused"])
    write_atomically(run.directory / "folds" / "metrics.json", json.dumps(result, indent=1))
