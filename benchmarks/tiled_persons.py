"""Per-person accuracy and pose estimation cost, on four JHMDB clips tiled into one frame."""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.common import print_result
from models import Recognizer
from models.inference.timeline import Segment
from pipeline.datasets import load_dataset
from pipeline.datasets.options import DatasetOptions
from pipeline.features.array_source import create_frame
from pipeline.poses.estimators import DEFAULT_ESTIMATOR, MAX_ESTIMATED_PERSONS, get_estimator
from pipeline.splits import parse_splits
from pipeline.video.decoders import open_video

WIDTH, HEIGHT = 320, 240  # of a JHMDB clip
FPS = 30
TIMING_FRAME_COUNT = 150


def sample_tilings(root: Path, subset: str, count: int) -> Iterator[tuple[list[str], np.ndarray]]:
    """Yield four labels and (4, frames, height, width, rgb) clips, cut to the shortest of them."""
    clips = load_dataset("jhmdb", DatasetOptions(root)).clips
    clips = [clip for clip in clips if parse_splits(clip.splits)["split1"] == subset]
    indices = np.random.default_rng(0).permutation(len(clips))[: 4 * count]
    videos = [(clips[i].label, open_video(Path(clips[i].sources.video))) for i in indices]
    videos.sort(key=lambda item: len(item[1].timestamps))  # so that few frames are cut
    for start in range(0, len(videos), 4):
        labels, group = zip(*videos[start : start + 4], strict=True)
        images = [[frame.to_rgb_array() for frame in video.read_frames()] for video in group]
        yield list(labels), np.array([clip[: len(images[0])] for clip in images])


def tile_clips(clips: np.ndarray) -> np.ndarray:
    return np.concatenate([np.concatenate(row, axis=2) for row in (clips[:2], clips[2:])], axis=1)


def assign_quadrants(segments: list[Segment]) -> dict[int, str]:
    """Return the label of each quadrant's most prominent track, which is its first segment."""
    labels = {}
    for segment in segments:
        left, top, right, bottom = segment.box
        # The estimated legs of a half-visible person extend into the quadrant below.
        y = min((top + bottom) / 2, top + HEIGHT / 4)
        quadrant = (left + right >= 2 * WIDTH) + 2 * (y >= HEIGHT)
        labels.setdefault(quadrant, segment.label)
    return labels


def measure_accuracy(recognizer: Recognizer, tilings: Iterator) -> None:
    """A clip with no track counts as an error, both alone and tiled."""

    def classify_persons(images: np.ndarray) -> list[Segment]:
        return recognizer.timeline(images, window=len(images) / FPS, threshold=0, per_person=True)

    counts = Counter()
    for labels, clips in tilings:
        segments = classify_persons(tile_clips(clips))
        tiled_labels = assign_quadrants(segments)
        counts.update(tilings=1, tracks=len(segments), complete=int(len(tiled_labels) == 4))
        for quadrant, (label, clip) in enumerate(zip(labels, clips, strict=True)):
            alone_label = assign_quadrants(classify_persons(clip)).get(0)
            for name, actual in (("alone", alone_label), ("tiled", tiled_labels.get(quadrant))):
                counts[name, "tracked"] += actual is not None
                counts[name, "correct"] += actual == label
    tiling_count = counts["tilings"]
    print_result("tilings with a track in each quadrant", f"{counts['complete']} of {tiling_count}")
    print_result("tracks per tiling", f"{counts['tracks'] / tiling_count:.1f}", "4")
    for name, target in (("alone", ""), ("tiled", "within 10 points of alone")):
        print_result(f"{name}: clips with a track", f"{counts[name, 'tracked']}")
        print_result(f"{name}: top-1", f"{25 * counts[name, 'correct'] / tiling_count:.1f}", target)


def measure_live_estimation(tilings: Iterator) -> None:
    """Play each tiling forward and backward, and bin the CPU time by the number of poses."""
    estimator, durations = get_estimator(DEFAULT_ESTIMATOR), {1: [], 4: []}
    for _, clips in tilings:
        single_clip = np.zeros_like(clips)
        single_clip[0] = clips[0]
        for person_count, images in ((1, tile_clips(single_clip)), (4, tile_clips(clips))):
            estimate_poses = estimator.start_session((2 * WIDTH, 2 * HEIGHT), MAX_ESTIMATED_PERSONS)
            frames = [create_frame(image)[0] for image in images]
            frames += frames[::-1]
            for index in range(TIMING_FRAME_COUNT):
                start = time.process_time()
                if len(estimate_poses(frames[index % len(frames)], index / FPS)) == person_count:
                    durations[person_count].append(time.process_time() - start)
    for person_count, target in ((1, "30 fps"), (4, "10 fps")):
        seconds = durations[person_count]
        value = f"{1000 * np.mean(seconds):.1f} over {len(seconds)} frames" if seconds else "n/a"
        print_result(f"CPU-ms per 640x480 frame with {person_count} pose(s)", value, target)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tiled_persons")
    parser.add_argument("run", type=Path, help="trained on split 1")
    parser.add_argument("root", type=Path, help="JHMDB's videos and split files")
    parser.add_argument("--subset", choices=["train", "test"], default="test")
    parser.add_argument("--tilings", type=int, default=67, help="default: all test clips")
    parser.add_argument("--timed-tilings", type=int, default=5)
    parser.add_argument("--stream", action="append", default=[], help="repeatable; default: all")
    arguments = parser.parse_args()
    root, subset = arguments.root, arguments.subset
    if arguments.tilings:
        recognizer = Recognizer(arguments.run, streams=arguments.stream, device="cpu")
        measure_accuracy(recognizer, sample_tilings(root, subset, arguments.tilings))
    if arguments.timed_tilings:
        measure_live_estimation(sample_tilings(root, subset, arguments.timed_tilings))


if __name__ == "__main__":
    main()
