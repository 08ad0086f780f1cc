"""Evaluation of a run: scores the test subset, fuses the streams and writes the results."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.appearance.embedding_cache import load_or_compute_embeddings
from models.appearance.encoder import AppearanceEncoder
from models.data.loader import (
    BatchLoader,
    ClipDataset,
    read_labels,
)
from models.data.splits import read_subsets
from models.devices import configure_malloc, resolve_torch_device
from models.evaluation.attention import render_attention_images
from models.evaluation.mistakes import list_mistakes
from models.evaluation.report import render_report
from models.run import Run
from models.scoring.fusion import Fusion, create_branch_fusion, create_equal_fusion, fuse_scores
from models.scoring.fusion_fitting import FUSION_FITTERS
from models.scoring.metrics import compute_metrics
from models.scoring.predictor import Predictor
from models.scoring.rejection_fitting import fit_rejection
from models.scoring.scores import Scores, concatenate_scores, load_scores, save_scores
from models.stream_names import APPEARANCE, STREAM_MODALITIES
from pipeline.errors import JoloError
from pipeline.shards.overlap import find_overlapping_ids
from pipeline.shards.reader import Shards
from pipeline.utils.files import format_csv, write_atomically

_BATCH_SIZE = 32


def evaluate_run(
    directory: str | Path, *, shard_directory: Path | None = None, device: str = "auto"
) -> dict[str, Any]:
    """Fit the run's fusion and rejection, and score its split into it. Return the metrics."""
    run, torch_device = Run.open(directory), resolve_torch_device(device)
    method, fusion = fit_fusion(run, run.require_streams())
    validation = _load_validation_scores(run, run.streams)
    run.save_rejection(fit_rejection(validation, fusion, **run.load_prototypes()))
    run.save_fusion(fusion)  # last, because its digests also validate the rejection
    shards = Shards(shard_directory or run.data)
    for name in run.streams:
        settings, modality = run.model_config.settings, STREAM_MODALITIES[name]
        if differences := shards.settings.list_differences(settings, modality):
            raise JoloError(
                f"{shards.directory}: extracted with {'; '.join(differences)}. "
                "Pass --data with shards that match the run's extraction settings"
            )
    cross_validation = run.load_cross_validation()
    return _evaluate_split(
        run,
        shards,
        run.split,
        (method, fusion),
        torch_device,
        run.directory,
        held_out_scores=_load_held_out_scores(run, fusion, bool(cross_validation)),
        cross_validation=cross_validation,
    )


def evaluate_external_shards(
    run: Run, shards: Shards, output_directory: Path, device: str = "auto"
) -> dict[str, Any]:
    """Score the first split of shards from another dataset. The run's own files are unchanged."""
    fitted_fusion, torch_device = (
        fit_fusion(run, run.require_streams()),
        resolve_torch_device(device),
    )
    return _evaluate_split(run, shards, None, fitted_fusion, torch_device, output_directory)


def _evaluate_split(
    run: Run,
    shards: Shards,
    split_name: str | None,
    fitted_fusion: tuple[str, Fusion],
    device: torch.device,
    output_directory: Path,
    *,
    held_out_scores: Sequence[Scores] = (),
    cross_validation: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write scores, `metrics.json` and `report.html`, and return the metrics.

    One process scores every test clip once, in float32, as prediction does. The test clips and
    `held_out_scores` are searched for wrong labels.
    """
    streams, (method, fusion) = run.streams, fitted_fusion
    shards.require_complete()
    split_name, (_, _, test_ids) = read_subsets(shards, split_name)
    # The split may have changed since training, and --init may have trained on another split.
    seen_ids = find_overlapping_ids(shards, test_ids, run.load_seen_spans(shards))
    test_ids = [clip_id for clip_id in test_ids if clip_id not in seen_ids]
    labels = read_labels(shards, test_ids, run.model_config.classes)
    clips = {name: ClipDataset(shards, run.get_stream(name), test_ids) for name in streams}
    configure_malloc()
    scores = {name: score_stream(run, name, shards, clips[name], device) for name in streams}
    fused = fuse_scores(scores, fusion)
    unscored_ids = sorted(set(test_ids) - set(fused.ids))
    metrics = {
        "dataset": run.model_config.settings.dataset,
        "split": split_name,
        "backbone": run.model_config.backbone,
        "test_clips": len(test_ids),
        "test_clips_trained_on": len(seen_ids),
        "test_clips_without_prediction": {
            clip_id: shards.get_failure_reason(clip_id) or f"it has no {' or '.join(streams)}"
            for clip_id in unscored_ids
        },
        "unrecorded_failures": shards.count_unrecorded_failures(),
        "streams": {name: compute_metrics(scores[name], labels) for name in streams},
        "fused": compute_metrics(fused, labels) | {"method": method, **asdict(fusion)},
        "equal": compute_metrics(fuse_scores(scores, create_branch_fusion(streams)), labels),
    }
    if APPEARANCE in streams and (others := [name for name in streams if name != APPEARANCE]):
        other_scores = fuse_scores(scores, fit_fusion(run, others)[1])
        metrics["without_appearance"] = compute_metrics(other_scores, labels)
    if cross_validation:
        metrics["cross_validation"] = cross_validation
    held_out = concatenate_scores([fused, *held_out_scores])
    mistakes = list_mistakes(held_out, run.model_config.classes)
    metrics["suspect_labels"] = [
        asdict(mistake) for mistake in mistakes if mistake.is_label_suspect
    ]

    for name, stream_scores in (scores | {"fused": fused}).items():
        save_scores(output_directory / "scores" / f"{name}.npz", stream_scores)
    rows = _generate_csv_rows(
        run.model_config.classes, test_ids, labels, {"fused": fused, **scores}
    )
    write_atomically(output_directory / "scores.csv", format_csv(rows))
    write_atomically(output_directory / "metrics.json", json.dumps(metrics, indent=1))
    images = render_attention_images(run, clips["rgb"]) if "rgb" in streams else []
    html = render_report(run, shards, metrics, scores, fusion, labels, images)
    write_atomically(output_directory / "report.html", html)
    return metrics


def _load_validation_scores(run: Run, streams: Iterable[str]) -> dict[str, Scores]:
    """Return no scores unless every stream has them."""
    paths = {name: run.get_stream_directory(name) / "validation.npz" for name in streams}
    is_complete = all(path.exists() for path in paths.values())
    return {name: load_scores(path) for name, path in paths.items()} if is_complete else {}


def _load_held_out_scores(run: Run, fusion: Fusion, has_folds: bool) -> list[Scores]:
    """Return the fused scores of training clips, from networks that had not seen them."""
    if has_folds:
        return [load_scores(run.directory / "folds" / "scores.npz")]
    validation = _load_validation_scores(run, fusion.weights)
    return [fuse_scores(validation, fusion)] if validation else []


def fit_fusion(run: Run, streams: Sequence[str]) -> tuple[str, Fusion]:
    """Return the method and its fusion of `streams`. Neither depends on a test clip."""
    method = run.model_config.recipe.fusion
    if method == "equal":
        return method, create_equal_fusion(streams)
    validation = _load_validation_scores(run, streams) if method in FUSION_FITTERS else {}
    if validation and (fusion := FUSION_FITTERS[method](validation)):
        return method, fusion
    return "branches", create_branch_fusion(streams)


def score_stream(
    run: Run, name: str, shards: Shards, clips: ClipDataset, device: torch.device
) -> Scores:
    batches: Iterable[tuple[Tensor, Any]]
    if name == APPEARANCE:
        encoder = AppearanceEncoder(run.model_config.recipe.appearance, device)
        batches = [(torch.from_numpy(load_or_compute_embeddings(shards, clips.ids, encoder)), None)]
    else:
        batches = BatchLoader(clips, device).generate_batches(np.arange(len(clips)), _BATCH_SIZE)
    predictor = Predictor({name: run.load_network(name).to(device)}, device)
    return Scores(
        clips.ids, clips.labels, predictor.predict_batches(name, batches, clips.class_count)
    )


def _generate_csv_rows(
    classes: Sequence[str], ids: Sequence[str], labels: np.ndarray, scores: Mapping[str, Scores]
) -> Iterator[list[Any]]:
    """Yield a header, then each clip's label and each stream's top class and probability."""
    yield ["clip", "label", *(name + suffix for name in scores for suffix in ("", "_score"))]
    predictions = [
        {
            clip_id: (classes[row.argmax()], round(float(row.max()), 6))
            for clip_id, row in zip(stream_scores.ids, stream_scores.probabilities, strict=True)
        }
        for stream_scores in scores.values()
    ]
    for clip_id, label in zip(ids, labels, strict=True):
        cells = (cell for by_clip in predictions for cell in by_clip.get(clip_id, ("", "")))
        yield [clip_id, classes[label], *cells]
