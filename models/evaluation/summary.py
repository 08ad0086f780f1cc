"""A run's metrics, as the terminal shows them."""

from collections.abc import Mapping
from typing import Any

import click

from pipeline.utils.terminal import print_table

_MAX_LISTED_CLIP_COUNT = 10


def _format_accuracy(result: Mapping[str, Any]) -> list[str]:
    """Return the cells of top-1 and its interval."""
    if result["top1"] is None:
        return ["n/a", ""]
    low, high = result["top1_interval"]
    return [f"{result['top1']:.1%}", f"{100 * low:.1f} to {100 * high:.1f}"]


def print_metrics(metrics: Mapping[str, Any]) -> None:
    weights = metrics["fused"]["weights"]
    fusions = {
        key: metrics[key] for key in ("fused", "without_appearance", "equal") if key in metrics
    }
    rows = [["stream", "top-1", "95 % interval", "top-5", "clips", "missing", "weight"]]
    for name, result in (metrics["streams"] | fusions).items():
        top5 = "n/a" if result["top5"] is None else f"{result['top5']:.1%}"
        weight = f"{weights[name]:.2f}" if name in weights else ""
        counts = result["clips"], result["lacking"]
        rows.append([name.replace("_", " "), *_format_accuracy(result), top5, *counts, weight])
    print_table(rows)
    if reasons := list(metrics["test_clips_without_prediction"].items()):
        click.echo(
            f"{len(reasons):,} of {metrics['test_clips']:,} test clips have no prediction, "
            "and count as errors:"
        )
        print_table([("", *row) for row in reasons[:_MAX_LISTED_CLIP_COUNT]])
        if len(reasons) > _MAX_LISTED_CLIP_COUNT:
            click.echo("  The report lists the others")
    if folds := metrics.get("cross_validation"):
        top1, interval = _format_accuracy(folds["streams"]["fused"])
        click.echo(
            f"{len(folds['fold_top1'])}-fold cross-validation on the training clips: {top1} "
            f"({interval}), with a standard deviation of {100 * folds['fold_deviation']:.1f} "
            "between folds"
        )
    if count := metrics["test_clips_trained_on"]:
        click.echo(f"{count:,} test clips are left out, because their content was trained on")
    if count := metrics["unrecorded_failures"]:
        click.echo(
            f"{count:,} failed clips are not counted, because shards of format 1 do not record "
            "their subsets. Run `extract` again, then `evaluate`"
        )
