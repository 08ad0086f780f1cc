"""UTD-MHAD and NW-UCLA with the default commands, over three seeds."""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.jhmdb import time_command
from pipeline.utils.terminal import print_table

SEEDS = range(3)


def write_published_nw_ucla(root: Path, output_directory: Path) -> Path:
    """Copy NW-UCLA so that `train` keeps the copies of test clips, as published results do.

    One coordinate of each view 2 clip moves by 0.01 mm, which changes its content digest.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in root.rglob("a*_v0?.json"):
        clip = json.loads(path.read_bytes())
        clip["skeletons"][0][0][0] += 1e-5 * path.stem.endswith("v02")
        (output_directory / path.name).write_text(json.dumps(clip))
    return output_directory


def measure_accuracies(dataset: str, root: Path, directory: Path) -> list[list[str]]:
    time_command("extract", "--dataset", dataset, "--root", root, "--out", directory / "shards")
    results = []
    for seed in SEEDS:
        run = directory / f"seed{seed}"
        time_command("train", "--data", directory / "shards", "--out", run, "--seed", seed)
        metrics = json.loads((run / "metrics.json").read_text())
        results.append(metrics["streams"] | {"fused": metrics["fused"]})
    accuracies = {name: [100 * result[name]["top1"] for result in results] for name in results[0]}
    return [
        [directory.name, name, *(f"{value:.1f}" for value in (*values, np.mean(values)))]
        for name, values in accuracies.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy_3d")
    parser.add_argument("data", type=Path, help="has the directories utd-mhad and nw-ucla")
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    data, directory = arguments.data, arguments.output_directory
    published = write_published_nw_ucla(data / "nw-ucla", directory / "published-clips")
    rows = [["dataset", "stream", *(f"seed {seed}" for seed in SEEDS), "mean"]]
    rows += measure_accuracies("utd-mhad", data / "utd-mhad", directory / "utd-mhad")
    rows += measure_accuracies("nw-ucla", data / "nw-ucla", directory / "nw-ucla")
    rows += measure_accuracies("nw-ucla", published, directory / "nw-ucla-published")
    print_table(rows)


if __name__ == "__main__":
    main()
