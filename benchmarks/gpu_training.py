"""`train` on a GPU, on clips of NTU's size: its rate, its start-up and the share of its input."""

import subprocess
import sys
import time

import numpy as np
import torch

from benchmarks.common import PROJECT_DIRECTORY, BenchmarkContext, print_result
from benchmarks.generated import create_ntu_stream, write_ntu_sized_shards
from models.data.loader import BatchLoader, ClipDataset
from models.data.splits import read_split
from models.devices import resolve_torch_device

CLIP_COUNT, EPOCH_COUNT, BATCH_SIZE = 12_000, 6, 64


def measure_input_seconds(clips: ClipDataset, device: torch.device) -> float:
    """Return the time to produce one epoch of batches."""
    loader = BatchLoader(clips, device, clips.load_resident_clips(device))
    for seed in range(2):  # the first epoch warms up
        start = time.perf_counter()
        for inputs, _ in loader.generate_batches(np.arange(len(clips)), BATCH_SIZE, seed):
            last = inputs
        last.cpu()
    return time.perf_counter() - start


def run_benchmark(context: BenchmarkContext) -> None:
    shards = write_ntu_sized_shards(context.scratch / "shards", CLIP_COUNT, flow=False)
    train_ids = read_split(shards, None, 0).train_ids
    command = [sys.executable, PROJECT_DIRECTORY / "cli.py", "train", "--stream", "joint"]
    command += ["--data", shards.directory, "--out", context.scratch / "run"]
    command += ["--epochs", str(EPOCH_COUNT)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        end_times = [time.perf_counter() - start for line in process.stdout if ", epoch " in line]
    assert len(end_times) == EPOCH_COUNT and not process.returncode
    epoch_seconds = end_times[-1] - end_times[-2]  # the last epochs do not validate
    print_result("stgcnpp joints, clips/s", f"{len(train_ids) / epoch_seconds:,.0f}", "4,000")
    print_result(
        "seconds to the first step", f"{end_times[0] - (end_times[2] - end_times[1]):.1f}", "5"
    )
    clips = ClipDataset(shards, create_ntu_stream(shards, "joint", "stgcnpp"), train_ids)
    input_seconds = measure_input_seconds(clips, resolve_torch_device("auto"))
    print_result("input's share of an epoch", f"{input_seconds / epoch_seconds:.1%}", "under 10%")
