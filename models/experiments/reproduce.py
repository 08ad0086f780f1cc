"""Reproduction of the papers' tables, with measured and published values in each row."""

from dataclasses import astuple, replace
from functools import cache
from pathlib import Path

import numpy as np

from models.data.splits import list_split_names
from models.devices import is_first_rank, resolve_torch_device
from models.evaluation.evaluate import evaluate_run
from models.experiments.profiling import profile_branch
from models.experiments.published_results import PUBLISHED_COSTS, ResultRow, ResultTable
from models.scoring.fusion import create_branch_fusion, fuse_scores
from models.scoring.scores import load_scores
from models.stream_names import STREAM_MODALITIES
from models.training.train import TrainOptions, train_run
from pipeline.shards.reader import Shards

TableCells = list[list[str]]  # a header, then rows


def reproduce_accuracy(
    table: ResultTable,
    shard_directory: Path,
    output_directory: Path,
    options: TrainOptions,
    device: str,
) -> TableCells:
    """Train the missing streams. Each row weights its modalities equally, as the papers do."""
    shards = Shards(shard_directory)
    dataset = shards.settings.dataset
    splits = list_split_names(shards)
    splits = [options.split] if options.split else splits if table.all_splits else splits[:1]
    selected_rows = [row for row in table.rows if options.backbone in (None, row.backbone)]

    def find_missing(row: ResultRow) -> list[str]:
        return [name for name in row.streams if STREAM_MODALITIES[name] not in shards.modalities]

    cells = [["backbone", "streams", "split", "top-1", "published", "published on"]]
    for split in splits:
        for backbone in dict.fromkeys(row.backbone for row in selected_rows):
            rows = [row for row in selected_rows if row.backbone == backbone]
            streams = [name for row in rows if not find_missing(row) for name in row.streams]
            run_name = (
                f"{shard_directory.absolute().name}-{split}-{Path(options.recipe).stem}-{backbone}"
            )
            directory = output_directory / run_name
            run_options = replace(options, streams=streams, backbone=backbone, split=split)
            train_run(shard_directory, directory, run_options, device=device)
            if not is_first_rank():
                continue
            metrics = evaluate_run(directory, shard_directory=shard_directory, device=device)
            for row in rows:
                missing = find_missing(row)
                measured = (
                    f"no {missing[0]} shards"
                    if missing
                    else _format_top1(directory, row, metrics["test_clips"])
                )
                is_published = any(name == dataset for name, _ in row.published)
                benchmark = (dataset, split) if is_published else ("ntu60", "xsub")
                top1 = row.published.get(benchmark)
                published = [f"{top1:g}", " ".join(benchmark)] if top1 else ["", ""]
                cells.append([backbone, " + ".join(row.streams), split, measured, *published])
    return cells


def _format_top1(directory: Path, row: ResultRow, clip_count: int) -> str:
    scores = {name: load_scores(directory / "scores" / f"{name}.npz") for name in row.streams}
    correct = fuse_scores(scores, create_branch_fusion(row.streams)).correct_mask
    return f"{100 * correct.sum() / clip_count:.1f}" if clip_count else "no test clips"


def reproduce_costs(device: str) -> TableCells:
    """Return Table 4, with the published values (time and memory: Tesla K80) in parentheses."""
    torch_device = resolve_torch_device(device)

    @cache
    def measure_cost(backbone: str, patches: bool) -> np.ndarray:
        profile = profile_branch(backbone, patches, torch_device)
        return np.array(astuple(profile)) / (1e6, 1e9, 1e-3, 1e6)

    time_heading = f"ms on {torch_device.type}"
    cells = [["network", "parameters, M", "multiply-adds, G", time_heading, "memory, MB"]]
    for name, (backbone, s_count, p_count, published) in PUBLISHED_COSTS.items():
        measured = s_count * measure_cost(backbone, False) + p_count * measure_cost(backbone, True)
        columns = zip(measured, published, (2, 1, 0, 0), strict=True)
        cells.append([name, *(f"{a:.{digits}f} ({b:.{digits}f})" for a, b, digits in columns)])
    return cells
