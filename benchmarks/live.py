"""Live recognition at 640x480: frame rate, label latency, memory, and a cold start."""

import resource
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import (
    THROW_CLIP,
    BenchmarkContext,
    get_clip_files,
    link_clip_copies,
    measure_command,
    measure_seconds,
    print_result,
)
from models import OnlineRecognizer
from pipeline.poses.formats.options import PoseReadOptions
from pipeline.poses.formats.reader import read_poses
from pipeline.video.decoders import open_video
from pipeline.video.encoder import write_video

_WITHOUT_APPEARANCE = ("joint", "bone", "jfp")
_FPS, _SECONDS = 30, 12


def _load_images(data: Path) -> list[np.ndarray]:
    """Crop a real clip to 640x480 around its person, and append it in reverse, so that it loops."""
    video, poses = get_clip_files(data, THROW_CLIP)
    keypoints = read_poses(poses, PoseReadOptions()).rescale_to_frame((1920, 1080)).positions
    left, top = np.clip(np.nanmedian(keypoints, axis=(0, 1, 2)) - (480, 360), 0, (960, 360))
    frames = (Image.fromarray(frame.to_rgb_array()) for frame in open_video(video).read_frames())
    box = (left, top, left + 960, top + 720)
    images = [np.asarray(frame.resize((640, 480), box=box)) for frame in frames]
    return images + images[::-1]


def _process_video(
    run: Path, images: list[np.ndarray], poses: Sequence | None, streams: Sequence[str], step: int
) -> tuple[float, list[float], list[list[np.ndarray]]]:
    """Process every `step`-th frame. Return the frame rate, the labels' latencies and the poses.

    The latency is that of a source that delivers the frames in real time, and drops none.
    """
    recognizer, results = OnlineRecognizer(run, streams=streams), []
    recognizer.process_frame(images[0], 0, poses and poses[0])  # loads the pose estimator
    durations, latencies, clock = [], [], 0.0

    def process_frame(index: int) -> None:
        image, joints = images[index % len(images)], poses and poses[index - 1]
        results.append([t.keypoints for t in recognizer.process_frame(image, index / _FPS, joints)])

    for index in range(step, _SECONDS * _FPS + 1, step):
        durations.append(measure_seconds(lambda index=index: process_frame(index)))
        clock = max(clock, index / _FPS) + durations[-1]
        if index % _FPS == 0 and index >= 2 * _FPS:  # a window ends
            latencies.append(clock - index / _FPS)
    return len(durations) / sum(durations), latencies, results


def _measure_memory(run: Path, image: np.ndarray, pose: np.ndarray) -> list[float]:
    """Return the resident megabytes after 6 and 60 minutes at 5 fps. A person stays a minute."""
    recognizer, megabytes = OnlineRecognizer(run, stride=2, streams=_WITHOUT_APPEARANCE), []
    image, pose = image[::4, ::4], pose / 4
    for index in range(1, 5 * 3600 + 1):
        recognizer.process_frame(image, index / 5, [pose] if index % 400 < 300 else [])
        if index in (5 * 360, 5 * 3600):
            page_count = int(Path("/proc/self/statm").read_text().split()[1])
            megabytes.append(page_count * resource.getpagesize() / 2**20)
    return megabytes


def run_benchmark(context: BenchmarkContext) -> None:
    scratch, images = context.scratch, _load_images(context.data)
    write_video(video := scratch / "clip.mp4", images[:60], np.arange(60) / _FPS)
    measure_command("pose", video)
    root = link_clip_copies(scratch / "clips", [video, video.with_suffix(".npz")], 6)
    measure_command("extract", "--root", root, "--out", scratch / "shards")
    run = scratch / "run"  # weights make no difference to the time
    measure_command("train", "--data", scratch / "shards", "--out", run, "--epochs", 0)

    # Memory comes first, because what the other measurements free would conceal growth.
    pose = read_poses(video.with_suffix(".npz"), PoseReadOptions()).positions[30, 0]
    first, last = _measure_memory(run, images[0], pose)
    name = "memory at 6 and 60 min, poses supplied, no appearance"
    print_result(name, f"{first:.0f} MB, {last:.0f} MB", "flat")
    tiled = [np.tile(np.asarray(Image.fromarray(image).reduce(2)), (2, 2, 1)) for image in images]
    for streams, appearance in ((_WITHOUT_APPEARANCE, "no appearance"), ((), "appearance")):
        fps, latencies, poses = _process_video(run, images, None, streams, step=1)
        name = f"pose estimation, {appearance}"
        print_result(f"one person, {name}", f"{fps:.0f} fps", "30 fps")
        result = f"median {np.median(latencies):.2f} s, maximum {max(latencies):.2f} s"
        print_result(f"label latency, {name}", result, "0.5 s")
        fps = _process_video(run, images, poses, streams, step=1)[0]
        print_result(f"one person, poses supplied, {appearance}", f"{fps:.0f} fps", "300 fps")
        fps, _, tiled_poses = _process_video(run, tiled, None, streams, step=3)
        result = f"{fps:.1f} fps, {np.mean(list(map(len, tiled_poses))):.1f} persons tracked"
        print_result(f"four persons at 10 fps, {name}", result, "10 fps")
    seconds = measure_command("predict", run, video)[0]
    print_result("cold `predict` of 60 frames, poses supplied, appearance", f"{seconds:.1f} s")
