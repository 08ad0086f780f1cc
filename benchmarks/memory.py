"""Training's peak memory on as many clips as NTU-120 has."""

import subprocess
import sys
import time

import psutil

from benchmarks.common import PROJECT_DIRECTORY, BenchmarkContext, print_result
from benchmarks.generated import write_ntu_sized_shards

CLIP_COUNT = 113_945
DURATION_SECONDS = 120


def run_benchmark(context: BenchmarkContext) -> None:
    write_ntu_sized_shards(context.scratch / "shards", CLIP_COUNT, flow=False)
    paths = ["--data", context.scratch / "shards", "--out", context.scratch / "run"]
    command = [sys.executable, PROJECT_DIRECTORY / "cli.py", "train", *paths, "--stream", "joint"]
    peak, deadline = 0, time.monotonic() + DURATION_SECONDS
    with psutil.Popen([*command, "--device", "cpu"], stdout=subprocess.DEVNULL) as training:
        while time.monotonic() < deadline:
            assert training.poll() is None, "training stopped"
            peak = max(peak, training.memory_info().rss)
            time.sleep(0.02)
        training.kill()
    print_result(
        f"{CLIP_COUNT:,} clips: peak in {DURATION_SECONDS} s of training",
        f"{peak / 1e9:.1f} GB",
        "a few",
    )
