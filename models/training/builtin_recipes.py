"""The built-in recipes, and YAML files that override them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from models.backbones.registry import get_backbone_entry
from models.recipes import LARGE_DATASET_CLIP_COUNT, PatchInputConfig, Recipe, SkeletonInputConfig
from pipeline.config import FeatureConfig
from pipeline.errors import JoloError

# These get larger rotations and crops, and more views, which lower accuracy with a single camera.
_MULTI_VIEW_DATASETS = ("ntu60", "ntu120", "nw-ucla")


def _build_default_recipe(backbone: str, settings: FeatureConfig) -> Recipe:
    view_count = 4 if settings.dimensions == 2 else 3
    skeleton = SkeletonInputConfig(
        pace=0.85, crop=0.3, posture=0.1, vigour=0.3, mirror=None, views=view_count
    )
    patches = PatchInputConfig(mirror=None, mean_channels=True, views=view_count)
    if backbone in ("tcn", "sagcn"):
        patches = replace(patches, jitter=0.3)
    if settings.dataset in _MULTI_VIEW_DATASETS:
        skeleton = replace(skeleton, turn=0.7, crop=0.5, views=5)
    return Recipe(skeleton=skeleton, patches=patches, fusion="calibrated")


def _build_paper_recipe(backbone: str, settings: FeatureConfig) -> Recipe:
    """JOLO-GCN: the backbone's published training, and equal weights for the two branches."""
    entry = get_backbone_entry(backbone)
    published = entry.kinetics_paper if settings.dataset == "kinetics400" else entry.paper
    if published is None:
        raise JoloError(f"backbone {backbone!r} has no published recipe. Use --recipe default")
    return Recipe(
        schedule=published.schedule,
        skeleton=published.skeleton,
        patches=PatchInputConfig(
            frames=64, sampling="loop", crop=0, jitter=0, fold_flow=True, squash=False
        ),
        dropout=published.dropout,
        initialisation="published",
        count_absent=True,
        fusion="branches",
    )


def _build_dual_stream_recipe(backbone: str, settings: FeatureConfig) -> Recipe:
    """Hu, Feng and Lee: ST-GCN and the video stream, with their probabilities averaged."""
    stgcn = _build_paper_recipe("stgcn", settings)
    return replace(
        stgcn,
        schedule=replace(stgcn.schedule, epochs=80, steps=tuple(range(10, 80, 10))),
        video_schedule=replace(Recipe().video_schedule, epochs=300, warmup=0, label_smoothing=0),
        fusion="equal",
    )


RECIPES = {
    "default": _build_default_recipe,
    "paper": _build_paper_recipe,
    "dual-stream": _build_dual_stream_recipe,
}


def select_default_backbone(recipe_name: str, train_clip_count: int, dimensions: int) -> str:
    small = "tcn" if dimensions == 2 else "sagcn"
    default = "stgcnpp" if train_clip_count >= LARGE_DATASET_CLIP_COUNT else small
    return {"default": default, "paper": "agcn", "dual-stream": "stgcn"}[recipe_name]


def read_recipe(name_or_path: str | Path) -> tuple[str, dict[str, Any]]:
    """Return the name of a built-in recipe and the overrides from a YAML file, if any."""
    if str(name_or_path) in RECIPES:
        return str(name_or_path), {}
    expected = f"expected one of {', '.join(RECIPES)}"
    if not Path(name_or_path).is_file():
        raise JoloError(f"unknown recipe {name_or_path}; {expected}, or a YAML file")
    try:
        overrides = yaml.safe_load(Path(name_or_path).read_bytes()) or {}
    except yaml.YAMLError as error:
        raise JoloError(f"{name_or_path}: invalid YAML: {error}") from error
    if not isinstance(overrides, dict):
        raise JoloError(f"{name_or_path}: expected a YAML mapping. See docs/training.md")
    base = str(overrides.pop("base", "default"))
    if base not in RECIPES:
        raise JoloError(f"{name_or_path}: unknown base {base!r}; {expected}")
    return base, overrides
