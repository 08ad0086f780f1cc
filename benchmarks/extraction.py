"""Whole clips beside FFmpeg's bare decoding and beside a decord and OpenCV baseline."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import (
    HUG_CLIP,
    PAPER_JFP_OPTIONS,
    THROW_CLIP,
    BenchmarkContext,
    decode_video,
    get_clip_files,
    link_clip_copies,
    measure_command,
    measure_median_seconds,
    measure_seconds,
    print_result,
)
from pipeline.config import FeatureConfig
from pipeline.datasets import load_dataset
from pipeline.datasets.options import DatasetOptions
from pipeline.datasets.types import FULL_CLIP_RANGE, ClipSources
from pipeline.features.extract import FeatureRequest, extract_features
from pipeline.features.source_reader import DecoderOptions, SourceReader
from pipeline.flow.solvers import build_solver
from pipeline.poses.layouts import LAYOUTS
from pipeline.video.decoders import open_video
from pipeline.video.decord import import_decord
from pipeline.video.encoder import write_video

OPENPOSE = FeatureConfig("custom", LAYOUTS["openpose18"], 2, patch_size=32)


def run_baseline(video: Path, poses: Path) -> np.ndarray:
    """Decode with decord, then call OpenCV once per patch of the first person."""
    cv2.setNumThreads(1)
    reader = import_decord().VideoReader(str(video), num_threads=1)
    entries, patches = json.loads(poses.read_bytes())["data"], []
    for index in range(len(reader)):
        frame = reader.next()
        if index % 2 == 0:
            gray = cv2.cvtColor(frame.asnumpy(), cv2.COLOR_RGB2GRAY)
            joints = (
                np.reshape(entries[index]["skeleton"][0]["pose"], (18, 2))[:14] * gray.shape[::-1]
            )
            patches.append(
                [cv2.getRectSubPix(gray, (32, 32), xy) if xy.any() else None for xy in joints]
            )
    solver = cv2.optflow.DualTVL1OpticalFlow_create()
    jfp = np.zeros((len(patches) - 1, 14, 8, 8, 2), np.float16)
    for pair, joint in np.ndindex(jfp.shape[:2]):
        first, second = patches[pair][joint], patches[pair + 1][joint]
        if first is not None and second is not None:
            flow = solver.calc(first, second, None)
            jfp[pair, joint] = cv2.resize(
                flow - flow.mean((0, 1)), (8, 8), interpolation=cv2.INTER_AREA
            )
    return jfp


def extract_clip(
    sources: ClipSources, settings: FeatureConfig, *modalities: str, reader: str = "av"
) -> None:
    """All that a worker does for a clip, from opening its files."""
    source_reader, solver = (
        SourceReader(sources, settings, DecoderOptions(reader)),
        build_solver("fused", settings.solver, None),
    )
    [features] = extract_features(
        source_reader, [FeatureRequest(FULL_CLIP_RANGE, ("skeleton", *modalities))], solver
    )
    assert not features.errors, features.errors


def _measure_videos(context: BenchmarkContext) -> None:
    video, poses = get_clip_files(context.data, THROW_CLIP)
    clip = partial(extract_clip, ClipSources("", str(poses), str(video)), OPENPOSE)
    bare, jfp, with_jap, crops, decord = measure_median_seconds(
        partial(decode_video, video),
        partial(clip, "jfp"),
        partial(clip, "jfp", "jap"),
        partial(clip, "rgb"),
        partial(clip, "jfp", reader="decord"),
    )
    baseline = measure_seconds(partial(run_baseline, video, poses))
    print_result("77 frames of 1080p: baseline, bare decoding", f"{baseline:.1f} s, {bare:.3f} s")
    print_result(
        "  JFP with PyAV, against the baseline", f"{jfp:.3f} s: {baseline / jfp:.0f}x", "120x"
    )
    print_result(
        "  JFP with decord, against the baseline",
        f"{decord:.3f} s: {baseline / decord:.0f}x",
        "80x",
    )
    print_result("  JFP with PyAV, over bare decoding", f"{jfp / bare:.2f}x", "1.4x")
    print_result("  JAP and JFP, over JFP alone", f"{with_jap / jfp:.2f}x", "1.15x")
    print_result("  person crops, over bare decoding", f"{crops / bare:.2f}x")

    hug_video, hug_poses = get_clip_files(context.data, HUG_CLIP)
    ntu = load_dataset("ntu60", DatasetOptions(context.data / "ntu"))
    small, source = context.scratch / "small.mp4", open_video(video)
    write_video(
        small,
        (cv2.resize(f.to_rgb_array(), (320, 240)) for f in source.read_frames()),
        source.timestamps,
    )
    for name, sources, settings in (
        (
            "76 frames of 1080p, two persons",
            ClipSources("", str(hug_poses), str(hug_video)),
            OPENPOSE,
        ),
        ("103 frames of 1080p H.264, Kinect joints", ntu.clips[0].sources, ntu.settings),
        (
            "77 frames of 320x240",
            ClipSources("", str(poses), str(small)),
            replace(OPENPOSE, patch_size=None),
        ),
    ):
        bare, jfp, with_jap = measure_median_seconds(
            partial(decode_video, sources.video),
            partial(extract_clip, sources, settings, "jfp"),
            partial(extract_clip, sources, settings, "jfp", "jap"),
        )
        print_result(
            name,
            f"{jfp:.3f} s: {jfp / bare:.2f}x bare decoding; with JAP {with_jap / jfp:.2f}x that",
        )


def _measure_datasets(context: BenchmarkContext) -> None:
    for name, directory, modalities, target in (
        ("ntu60", "ntu", (), "300"),
        ("kinetics400", "kinetics", (), "240,000 in minutes on 16 cores"),
        ("nw-ucla", "nw-ucla", (), ""),
        *(("utd-mhad", "utd-mhad", (modality,), "") for modality in ("jfp", "jdp", "rgb")),
    ):
        dataset = load_dataset(name, DatasetOptions(context.data / directory))
        clips = dataset.clips[:: len(dataset.clips) // 12 or 1]
        calls = [
            partial(extract_clip, clip.sources, dataset.settings, *modalities) for clip in clips
        ]
        rate = len(calls) / sum(measure_median_seconds(*calls, repeats=3))
        print_result(
            f"{name} clips/s a core, {(*modalities, 'skeletons')[0]}", f"{rate:,.0f}", target
        )


def _measure_worker_scaling(context: BenchmarkContext) -> None:
    root, rates = (
        link_clip_copies(context.scratch / "many", get_clip_files(context.data, THROW_CLIP), 150),
        [],
    )
    for worker_count in (1, 2):
        options = [
            "--out",
            context.scratch / f"out{worker_count}",
            "--workers",
            worker_count,
            "--device",
            "cpu",
        ]
        rates.append(
            150
            / measure_command(
                "extract", "--root", root, "--patch-size", 32, *PAPER_JFP_OPTIONS, *options
            )[0]
        )
    text = f"{rates[0]:.1f} and {rates[1]:.1f}: {rates[1] / rates[0]:.2f}x"
    print_result("`extract` clips/s with one and two workers, start included", text, "1.8x")


def run_benchmark(context: BenchmarkContext) -> None:
    _measure_videos(context)
    _measure_datasets(context)
    _measure_worker_scaling(context)
