"""JHMDB's three splits, from raw videos, with the default commands."""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from models.evaluation.evaluate import fit_fusion
from models.run import Run
from models.scoring.fusion import fuse_scores
from models.scoring.scores import load_scores
from pipeline.datasets import load_dataset
from pipeline.datasets.options import DatasetOptions
from pipeline.extraction.driver import extract_dataset
from pipeline.splits import parse_splits
from pipeline.utils.terminal import print_table

CLI_PATH = Path(__file__).parents[1] / "cli.py"
SPLITS = ("split1", "split2", "split3")
FEW_SHOT_CLIP_COUNT = 5


def time_command(*arguments: object) -> float:
    start = time.monotonic()
    subprocess.run([sys.executable, CLI_PATH, *map(str, arguments)], check=True)
    return (time.monotonic() - start) / 60


def compute_top1(run: Run, streams: list[str]) -> float:
    """Fuse `streams` with weights that are fitted for them on the validation clips."""
    scores = {name: load_scores(run.directory / "scores" / f"{name}.npz") for name in streams}
    clip_count = json.loads((run.directory / "metrics.json").read_text())["test_clips"]
    return 100 * fuse_scores(scores, fit_fusion(run, streams)[1]).correct_mask.sum() / clip_count


def add_few_shot_splits(root: Path, shard_directory: Path) -> None:
    """Add a split with five random training clips per class for each official one."""
    dataset = load_dataset("jhmdb", DatasetOptions(root))
    order = np.random.default_rng(0).permutation(len(dataset.clips))
    counts, clips = Counter(), list(dataset.clips)
    for index in order:
        clip = clips[index]
        for split, subset in parse_splits(clip.splits).items():
            counts[split, clip.label] += subset == "train"
            if subset == "test" or counts[split, clip.label] <= FEW_SHOT_CLIP_COUNT:
                clips[index] = replace(clip, splits=f"{clips[index].splits} {split}-few={subset}")
    extract_dataset(replace(dataset, clips=clips), shard_directory)


def print_accuracies(output_directory: Path) -> None:
    runs = [Run.open(output_directory / split) for split in SPLITS]
    few_shot_runs = [Run.open(output_directory / f"{split}-few") for split in SPLITS]
    streams = runs[0].streams
    selections = [
        *([name] for name in streams),
        ["joint", "bone"],
        ["joint", "bone", "jfp"],
        streams,
    ]
    rows = [["streams", *SPLITS, "mean", f"mean with {FEW_SHOT_CLIP_COUNT} clips a class"]]
    for selection in selections:
        accuracies = [compute_top1(run, selection) for run in runs]
        few_shot = np.mean([compute_top1(run, selection) for run in few_shot_runs])
        values = (*accuracies, np.mean(accuracies), few_shot)
        rows.append([" + ".join(selection), *(f"{value:.1f}" for value in values)])
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.jhmdb")
    parser.add_argument("root", type=Path, help="the videos and the split files")
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    root, directory = arguments.root, arguments.output_directory
    shards = directory / "shards"

    def train_split(split: str) -> float:
        return time_command("train", "--data", shards, "--split", split, "--out", directory / split)

    extraction = time_command("extract", "--dataset", "jhmdb", "--root", root, "--out", shards)
    training = ", ".join(f"{train_split(split):.1f}" for split in SPLITS)
    add_few_shot_splits(root, shards)
    for split in SPLITS:
        train_split(f"{split}-few")
    print_accuracies(directory)
    print(f"Minutes, less whatever was cached: extract {extraction:.1f}; train {training}")


if __name__ == "__main__":
    main()
