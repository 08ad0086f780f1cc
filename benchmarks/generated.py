"""Shards of random clips that have NTU's sizes and its mix of one and two persons."""

from pathlib import Path

import numpy as np

from models.recipes import apply_overrides, resolve_recipe_defaults
from models.streams import ModelConfig, Stream
from models.training.builtin_recipes import RECIPES
from pipeline import Shards
from pipeline.config import FeatureConfig
from pipeline.poses.layouts import LAYOUTS
from pipeline.shards.format import ClipMetadata
from pipeline.shards.partitions import Partition
from pipeline.shards.writer import open_shard_writer


def write_ntu_sized_shards(directory: Path, clip_count: int, *, flow: bool) -> Shards:
    """As in NTU-120's cross-subject split, 55 % of the clips train."""
    settings, rng = FeatureConfig("ntu120", LAYOUTS["kinect25"], 3), np.random.default_rng(0)
    classes = tuple(map(str, range(120)))
    with open_shard_writer(directory, settings, classes, Partition()) as writer:
        for clip in range(clip_count):
            label, subject = clip % 120, clip // 120 % 20
            pair_count, person_count = rng.integers(25, 56), 1 + (label < 26)
            split = "xsub=train" if subject < 11 else "xsub=test"
            joints = rng.standard_normal((2 * pair_count, person_count, 25, 3), np.float32)
            writer.add(
                "skeleton", ClipMetadata(str(clip), 0, str(label), str(subject), split), joints, ()
            )
            if flow:
                cells = rng.standard_normal((pair_count, person_count, 14, 8, 8, 2), np.float32)
                writer.add("jfp", ClipMetadata(str(clip), 0), cells.astype(np.float16), ())
            writer.flush_if_due()
        writer.finish(())
    return Shards(directory)


def create_ntu_stream(shards: Shards, name: str, backbone: str) -> Stream:
    """Return the stream as the default recipe configures it for all of NTU-60, with flips."""
    recipe = resolve_recipe_defaults(RECIPES["default"](backbone, shards.settings), 40_000, 80)
    recipe = apply_overrides(recipe, {key: {"mirror": True} for key in ("skeleton", "patches")}, "")
    return Stream(name, ModelConfig(shards.settings, shards.classes, backbone, recipe, 2))
