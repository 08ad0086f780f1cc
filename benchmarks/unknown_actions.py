"""Rejection of five JHMDB classes that the default streams were not trained on, on split 1."""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy.stats import mannwhitneyu

from benchmarks.jhmdb import time_command
from models.appearance.embedding_cache import load_or_compute_embeddings
from models.appearance.encoder import AppearanceEncoder
from models.data.loader import ClipDataset
from models.data.splits import read_subsets
from models.evaluation.evaluate import score_stream
from models.run import Run
from models.stream_names import APPEARANCE
from pipeline.datasets import load_dataset
from pipeline.datasets.options import DatasetOptions
from pipeline.extraction.driver import extract_dataset
from pipeline.shards.reader import Shards

SPLIT, UNSEEN_CLASS_COUNT = "split1", 5


def compute_test_margins(run: Run, shards: Shards) -> dict[str, float]:
    """Score every test clip of `shards` from the streams that it has."""
    device, test_ids = torch.device("cpu"), read_subsets(shards, SPLIT)[1][2]
    # `ClipDataset` needs an index for each label, and the networks' outputs do not depend on it.
    labeled_run = replace(run, model_config=replace(run.model_config, classes=shards.classes))
    probabilities = {}
    for name in run.streams:
        clips = ClipDataset(shards, labeled_run.get_stream(name), test_ids)
        clips.class_count = len(run.model_config.classes)
        scores = score_stream(run, name, shards, clips, device)
        for clip_id, row in zip(scores.ids, scores.probabilities, strict=True):
            probabilities.setdefault(clip_id, {})[name] = row[None]
    encoder = AppearanceEncoder(run.model_config.recipe.appearance, device)
    fusion, rejection, margins = run.load_fusion(), run.load_rejection(), {}
    for clip_id, by_stream in probabilities.items():
        embeddings = None
        if APPEARANCE in by_stream:
            embeddings = load_or_compute_embeddings(shards, [clip_id], encoder)
        margins[clip_id] = rejection.compute_margins(fusion, by_stream, embeddings).item()
    return margins


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.unknown_actions")
    parser.add_argument("root", type=Path, help="the videos and the split files")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--shards", type=Path, help="JHMDB's shards, to avoid extracting them")
    parser.add_argument("--seed", type=int, default=0, help="selects the unseen classes")
    parser.add_argument("--epochs", type=int)
    arguments = parser.parse_args()
    dataset = load_dataset("jhmdb", DatasetOptions(arguments.root))
    shard_directory = arguments.shards or arguments.output_directory / "shards"
    if not arguments.shards:
        extract_dataset(dataset, shard_directory)
    rng, directory = np.random.default_rng(arguments.seed), arguments.output_directory
    unseen_classes = sorted(rng.permutation(dataset.classes)[:UNSEEN_CLASS_COUNT].tolist())
    known_directory = directory / f"known-shards-{arguments.seed}"
    run_directory = directory / f"run-{arguments.seed}"
    if not known_directory.exists():
        shutil.copytree(shard_directory, known_directory)
    known_dataset = replace(
        dataset,
        classes=tuple(name for name in dataset.classes if name not in unseen_classes),
        clips=[clip for clip in dataset.clips if clip.label not in unseen_classes],
    )
    extract_dataset(known_dataset, known_directory, prune=True)
    options = () if arguments.epochs is None else ("--epochs", arguments.epochs)
    time_command(
        "train", "--data", known_directory, "--split", SPLIT, "--out", run_directory, *options
    )

    shards = Shards(shard_directory)
    by_clip = compute_test_margins(Run.open(run_directory), shards)
    is_unseen = np.array([shards.entry(clip_id).label in unseen_classes for clip_id in by_clip])
    margins = np.array(list(by_clip.values()))
    known, unseen = margins[~is_unseen], margins[is_unseen]
    print(f"Unseen classes: {', '.join(unseen_classes)}")
    print(f"AUROC: {mannwhitneyu(known, unseen).statistic / len(known) / len(unseen):.3f}")
    for name, values in (("known", known), ("unseen", unseen)):
        print(f"Rejected: {np.mean(values < 0):.1%} of {len(values)} {name} test clips")


if __name__ == "__main__":
    main()
