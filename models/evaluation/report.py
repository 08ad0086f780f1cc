"""Computes the data for `report.html` and renders it. The template escapes all text."""

from collections.abc import Mapping
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from models.evaluation.mistakes import list_mistakes, render_thumbnail
from models.run import Run
from models.scoring.fusion import Fusion, fuse_scores
from models.scoring.metrics import compute_class_accuracies, compute_confusion_matrix
from models.scoring.scores import Scores
from models.stream_names import APPEARANCE, STREAM_MODALITIES
from pipeline.config import SKELETON
from pipeline.shards.reader import Shards

_MAX_CONFUSION_PAIRS = _MAX_THUMBNAIL_COUNT = 12


def render_report(
    run: Run,
    shards: Shards,
    metrics: Mapping[str, Any],
    scores: Mapping[str, Scores],
    fusion: Fusion,
    test_labels: np.ndarray,
    attention: list[dict[str, str]],
) -> str:
    fused, frame_ids = fuse_scores(scores, fusion), set(shards.ids_with("frames"))
    worst = list_mistakes(fused, run.model_config.classes)[:_MAX_THUMBNAIL_COUNT]
    counts = compute_confusion_matrix(fused)
    fractions = counts / np.maximum(np.bincount(test_labels, minlength=len(counts)), 1)[:, None]
    cells = [
        {"true": i, "predicted": j, "count": counts[i, j], "fraction": fractions[i, j]}
        for i, j in zip(*counts.nonzero(), strict=True)
    ]
    errors = sorted((c for c in cells if c["true"] != c["predicted"]), key=lambda c: -c["count"])
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["percent"] = lambda value: "n/a" if value is None else f"{100 * value:.1f}"
    source = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    return environment.from_string(source).render(
        metrics=metrics,
        seed=run.seed,
        classes=run.model_config.classes,
        curves={name: _load_curves(run, name) for name in scores if name != APPEARANCE},
        cells=cells,
        worst_errors=[(m, render_thumbnail(shards, m.clip, m.clip in frame_ids)) for m in worst],
        confusion_pairs=errors[:_MAX_CONFUSION_PAIRS],
        gains=_compute_class_gains(run, scores, fusion, test_labels),
        attention=attention,
    )


def _load_curves(run: Run, name: str) -> dict[str, Any]:
    """Return the stream's learning curves as points normalized to [0, 1] on both axes."""
    epochs = run.load_curves(name)
    max_loss = max((epoch["loss"] for epoch in epochs), default=1) or 1
    lines = {
        key: [((i + 1) / len(epochs), e[key] / scale) for i, e in enumerate(epochs) if key in e]
        for key, scale in (("loss", max_loss), ("train_top1", 1), ("validation_top1", 1))
    }
    return {"epoch_count": len(epochs), "max_loss": max_loss, "lines": lines}


def _compute_class_gains(
    run: Run, scores: Mapping[str, Scores], fusion: Fusion, test_labels: np.ndarray
) -> list[dict[str, Any]]:
    """The paper's Figure 5: each class's accuracy from skeletons, from JFP and from both."""
    names = [name for name in fusion.weights if STREAM_MODALITIES[name] == SKELETON]
    if not names or "jfp" not in scores:
        return []
    skeleton, jfp, both = (
        compute_class_accuracies(fuse_scores(scores, fusion.select_streams(streams)), test_labels)
        for streams in (names, ["jfp"], [*names, "jfp"])
    )
    classes = run.model_config.classes
    return [
        {"name": classes[i], "skeleton": skeleton[i], "jfp": jfp[i], "both": both[i]}
        for i in np.argsort(skeleton - both, kind="stable")
        if not np.isnan(jfp[i])
    ]
