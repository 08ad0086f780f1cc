"""Timing, printing, and the inputs that several benchmarks use."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np

PROJECT_DIRECTORY = Path(__file__).parent.parent
# The features of the public datasets, for clips that are linked into a custom one.
PAPER_JFP_OPTIONS = (
    "--modality",
    "jfp",
    "--patch-scale",
    1,
    "--patch-smoothing",
    0,
    "--no-keep-mean-flow",
)
THROW_CLIP = "ntu-openpose/S004C003P003R001A007_rgb"  # the 77-frame clip
HUG_CLIP = "ntu-openpose/S004C002P003R001A055_rgb"  # the only clip that the solver was tuned on


@dataclass(frozen=True)
class BenchmarkContext:
    data: Path
    peer: Path | None
    scratch: Path


def print_result(name: str, value: str, target: str = "") -> None:
    print(f"  {name:58} {value}{f'   (target: {target})' if target else ''}", flush=True)


def measure_median_seconds(*calls: Callable[[], object], repeats: int = 7) -> list[float]:
    """Each call's median time after a warm-up. Calls are interleaved, so noise affects all."""
    durations = []
    for _ in range(repeats + 1):
        durations.append([measure_seconds(call) for call in calls])
    return np.median(durations[1:], axis=0).tolist()


def measure_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def decode_video(path: Path) -> None:
    with av.open(str(path)) as file:
        file.streams.video[0].codec_context.thread_count = 1
        for _ in file.decode(video=0):
            pass


def measure_command(*arguments: object) -> tuple[float, float]:
    """Run `jolo`; return its seconds and the peak megabytes of its largest process."""
    start = time.perf_counter()
    # A fresh parent, since a child's peak starts from the size of the process that forked it.
    program = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [
        sys.executable,
        "-c",
        program,
        sys.executable,
        PROJECT_DIRECTORY / "cli.py",
        *arguments,
    ]
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return time.perf_counter() - start, int(process.stdout) / 1024


def link_clip_copies(root: Path, files: list[Path], count: int) -> Path:
    """A dataset of `count` clips in two class directories, each a link to these files."""
    for index in range(count):
        directory = root / f"class{index % 2}"
        directory.mkdir(parents=True, exist_ok=True)
        for file in files:
            os.symlink(file, directory / f"{index}{file.suffix}")
    return root


def get_clip_files(data: Path, clip: str) -> list[Path]:
    return [data / f"{clip}.avi", data / f"{clip}.json"]
