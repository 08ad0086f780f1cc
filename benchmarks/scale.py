"""Time and memory against the number of clips."""

import numpy as np
import torch

from benchmarks.common import (
    PAPER_JFP_OPTIONS,
    BenchmarkContext,
    link_clip_copies,
    measure_command,
    measure_seconds,
    print_result,
)
from models.data.loader import BatchLoader, ClipDataset
from models.recipes import Recipe, resolve_recipe_defaults
from models.streams import ModelConfig, Stream
from pipeline import Shards
from pipeline.video.encoder import write_video


def run_benchmark(context: BenchmarkContext) -> None:
    rng, files = (
        np.random.default_rng(0),
        [context.scratch / "tiny.mp4", context.scratch / "tiny.npz"],
    )
    write_video(files[0], rng.integers(0, 256, (3, 32, 32, 3), np.uint8), np.arange(3) / 30)
    np.savez(
        files[1], keypoints=np.tile(rng.uniform(4, 28, (14, 2)), (3, 1, 1, 1)), layout="jolo14"
    )
    for clip_count in (5_000, 57_000):
        _measure_dataset(
            context,
            link_clip_copies(context.scratch / f"clips{clip_count}", files, clip_count),
            clip_count,
        )


def _measure_dataset(context: BenchmarkContext, root: object, clip_count: int) -> None:
    output_directory = context.scratch / f"shards{clip_count}"
    for name, target in (("extraction", ""), ("rerun with nothing to do", "15 s for 57,000")):
        seconds, peak = measure_command(
            "extract",
            "--root",
            root,
            "--out",
            output_directory,
            "--device",
            "cpu",
            *PAPER_JFP_OPTIONS,
        )
        print_result(
            f"{clip_count:,} tiny clips: {name}", f"{seconds:.1f} s, peak {peak:.0f} MB", target
        )
    print_result(
        f"{clip_count:,} tiny clips: opening the shards",
        f"{measure_seconds(lambda: Shards(output_directory).ids):.2f} s",
    )
    shards = Shards(output_directory)
    model_config = ModelConfig(
        shards.settings,
        shards.classes,
        "stgcnpp",
        resolve_recipe_defaults(Recipe(), clip_count, 3),
        1,
    )
    clips = ClipDataset(shards, Stream("jfp", model_config), shards.ids)
    batches = BatchLoader(clips, torch.device("cpu")).generate_batches(np.arange(clip_count), 64)
    print_result(
        f"{clip_count:,} tiny clips: an epoch of loading",
        f"{measure_seconds(lambda: sum(1 for _ in batches)):.1f} s",
    )
