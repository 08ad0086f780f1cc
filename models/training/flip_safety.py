"""Whether horizontal flips preserve a dataset's labels, measured on held-out training clips.

A flip is unsafe if it exchanges two classes, such as "swipe left" and "swipe right". A class that
is merely always performed with the right hand has no such counterpart, and gains from flips.
"""

from dataclasses import replace

import numpy as np
import torch

from models.data.loader import BatchLoader, ClipDataset
from models.recipes import apply_overrides
from models.streams import ModelConfig, Stream
from pipeline.config import SKELETON
from pipeline.errors import JoloError
from pipeline.shards.reader import Shards

_MAX_CLIP_COUNT, _FOLD_COUNT = 1000, 5
_FRAME_COUNT, _PATCH_SEGMENT_COUNT = 16, 2
_RIDGE_PENALTY = 0.3
_MIN_EXCHANGED_FRACTION, _MIN_EXCHANGED_COUNT = 0.5, 2  # of each class's correct predictions


def _load_features(clips: ClipDataset) -> np.ndarray:
    """Return (2, clips, features): the main person, as stored and flipped."""
    settings = clips.stream.model_config.settings
    batches = BatchLoader(clips, torch.device("cpu")).generate_batches(np.arange(len(clips)), 64)
    inputs = torch.cat([batch[:, 0] for batch, _ in batches]).float()
    pair = inputs.unflatten(1, (2, -1)).transpose(0, 1).numpy()
    if clips.stream.modality == SKELETON:
        pair = pair[..., : settings.dimensions]
        parts = [pair[:, :, ::3], np.diff(pair[:, :, 1::3], axis=2)]
    else:
        segments = np.arcsinh(pair).reshape(
            2, len(clips), _PATCH_SEGMENT_COUNT, -1, pair[0, 0, 0].size
        )
        parts = [segments.mean(axis=3)]
    parts = [part.reshape(2, len(clips), -1) for part in parts]
    parts = [part - part[0].mean(axis=0) for part in parts]
    features = np.concatenate([part / (part[0].std() + 1e-9) for part in parts], axis=-1)
    return features / (np.linalg.norm(features, axis=-1, keepdims=True) + 1e-9)


def find_exchanged_classes(features: np.ndarray, labels: np.ndarray, class_count: int) -> list[int]:
    """Cross-validate kernel ridge regression, and return the classes that flipping exchanges."""
    kernels = np.exp(2 * (features @ features[0].T - 1))
    folds = labels.argsort(kind="stable").argsort() % _FOLD_COUNT
    predictions = np.zeros((2, len(labels)), int)
    for is_held_out in (folds == fold for fold in range(_FOLD_COUNT)):
        train = np.flatnonzero(~is_held_out)
        matrix = kernels[0][np.ix_(train, train)] + _RIDGE_PENALTY * np.eye(len(train))
        weights = np.linalg.solve(matrix, np.eye(class_count)[labels[train]])
        predictions[:, is_held_out] = (kernels[:, is_held_out][..., train] @ weights).argmax(
            axis=-1
        )
    counts, is_correct = np.zeros((class_count, class_count)), predictions[0] == labels
    np.add.at(counts, (labels[is_correct], predictions[1, is_correct]), 1)
    min_counts = np.maximum(_MIN_EXCHANGED_FRACTION * counts.sum(axis=1), _MIN_EXCHANGED_COUNT)
    becomes = (counts >= min_counts[:, None]) & ~np.eye(class_count, dtype=bool)
    return np.flatnonzero((becomes & becomes.T).any(axis=1)).tolist()


def find_flip_obstacle(
    shards: Shards, train_ids: list[str], config: ModelConfig, stream_name: str
) -> str | None:
    """Return why the stream's inputs must not be flipped, or None if they may be."""
    try:
        _ = config.settings.layout.flip_indices
    except JoloError:
        return "the layout has no left_ and right_ joints"
    sampling = {
        "frames": _FRAME_COUNT,
        "sampling": "uniform",
        "crop": 0,
        "views": 2,
        "mirror": True,
    }
    recipe = apply_overrides(config.recipe, {"skeleton": sampling, "patches": sampling}, "recipe")
    stream = Stream(stream_name, replace(config, recipe=recipe))
    ids = np.random.default_rng(0).permutation(ClipDataset(shards, stream, train_ids).ids)
    clips = ClipDataset(shards, stream, ids[:_MAX_CLIP_COUNT].tolist())
    if len(clips) < 2 * _MIN_EXCHANGED_COUNT * clips.class_count:
        return "there are too few clips to test them"
    features = _load_features(clips)
    classes = find_exchanged_classes(features, clips.labels, clips.class_count)
    return f"they exchange {', '.join(config.classes[i] for i in classes)}" if classes else None
