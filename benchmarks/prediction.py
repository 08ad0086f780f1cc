"""Prediction on one NTU clip, and memory on long videos."""

from pathlib import Path

import av
import numpy as np

from benchmarks.common import (
    PAPER_JFP_OPTIONS,
    THROW_CLIP,
    BenchmarkContext,
    get_clip_files,
    link_clip_copies,
    measure_command,
    measure_median_seconds,
    print_result,
)
from models import Recognizer
from pipeline.datasets.synthetic import write_dataset


def _write_looped_video(stem: Path, minutes: int, target: Path) -> Path:
    """Loop a clip and its poses by stream copy."""
    poses = np.load(stem.with_suffix(".npz"))["keypoints"]
    repeat_count = minutes * 60 * 30 // len(poses)
    np.savez(
        target.with_suffix(".npz"),
        keypoints=np.tile(poses, (repeat_count, 1, 1, 1)),
        layout="jolo14",
    )
    with av.open(str(target), "w") as output:
        stream = None
        for repeat_index in range(repeat_count):
            with av.open(str(stem.with_suffix(".mp4"))) as source:
                stream = stream or output.add_stream_from_template(source.streams.video[0])
                shift = round(repeat_index * len(poses) / 30 / source.streams.video[0].time_base)
                for packet in filter(lambda packet: packet.size, source.demux()):
                    packet.pts, packet.dts, packet.stream = (
                        packet.pts + shift,
                        packet.dts + shift,
                        stream,
                    )
                    output.mux(packet)
    return target


def run_benchmark(context: BenchmarkContext) -> None:
    print_result(
        "`--help`", f"{np.median([measure_command('--help')[0] for _ in range(5)]):.2f} s", "0.3 s"
    )
    scratch, (video, poses) = context.scratch, get_clip_files(context.data, THROW_CLIP)
    root, run = link_clip_copies(scratch / "clips", [video, poses], 6), scratch / "run"
    measure_command("extract", "--root", root, "--out", scratch / "shards", *PAPER_JFP_OPTIONS)
    # The sizes that the default recipe takes on NTU. Weights make no difference to the time.
    (recipe := scratch / "ntu.yaml").write_text("{skeleton: {frames: 64}, patches: {frames: 40}}")
    untrained = ("train", "--backbone", "stgcnpp", "--epochs", 0)
    measure_command(*untrained, "--data", scratch / "shards", "--out", run, "--recipe", recipe)
    recognizer = Recognizer(run)
    warm = measure_median_seconds(lambda: recognizer.predict(video, poses))[0]
    print_result(
        "77 frames of 1080p, poses supplied, no appearance, warm", f"{warm:.2f} s", "0.6 s"
    )
    cold = np.median([measure_command("predict", run, video)[0] for _ in range(3)])
    print_result("the same by a cold `predict`", f"{cold:.1f} s", "2.15 s")

    write_dataset(scratch / "drawn", subject_count=2, repetition_count=1)
    measure_command(
        "extract", "--root", scratch / "drawn", "--out", scratch / "small", *PAPER_JFP_OPTIONS
    )
    measure_command(*untrained, "--data", scratch / "small", "--out", scratch / "brief")
    for minutes in (6, 60):
        long = _write_looped_video(
            scratch / "drawn/squat/s0-0", minutes, scratch / f"{minutes}.mp4"
        )
        seconds, peak = measure_command(
            "predict", scratch / "brief", long, "--window", 2, "--stride", 2
        )
        print_result(
            f"timeline of {minutes} minutes at 224x192", f"{seconds:.0f} s, peak {peak:.0f} MB"
        )
