"""UTD-MHAD (Chen, Jafari and Kehtarnavaz 2015). Its depth frames are used as grayscale video."""

import re

from pipeline.config import FeatureConfig
from pipeline.datasets.options import DatasetOptions
from pipeline.datasets.types import Clip, ClipSources, Dataset
from pipeline.poses.layouts import LAYOUTS
from pipeline.utils.files import walk_directory

CLASSES = (
    "swipe left", "swipe right", "wave", "clap", "throw", "cross arms", "basketball shoot",
    "draw x", "draw circle clockwise", "draw circle anticlockwise", "draw triangle", "bowling",
    "boxing", "baseball swing", "tennis swing", "arm curl", "tennis serve", "push", "knock",
    "catch", "pick up and throw", "jog", "walk", "sit to stand", "stand to sit", "lunge", "squat",
)  # fmt: skip
_FILE_PATTERN = re.compile(r"(a(\d+)_s(\d+)_t\d+)_(skeleton|depth)\.mat")


def load_utd_mhad(options: DatasetOptions) -> Dataset:
    paths_by_clip: dict[tuple[str, int, int], dict[str, str]] = {}
    for directory, _, files in walk_directory(options.root):
        for match in filter(None, map(_FILE_PATTERN.fullmatch, files)):
            clip = (match[1], int(match[2]), int(match[3]))
            paths_by_clip.setdefault(clip, {})[match[4]] = f"{directory}/{match[0]}"
    clips = [
        Clip(
            name,
            CLASSES[action - 1],
            ClipSources(name, poses=paths.get("skeleton"), depth=paths.get("depth")),
            "xsub=train" if subject % 2 else "xsub=test",
            subject=f"s{subject}",
        )
        for (name, action, subject), paths in paths_by_clip.items()
        if 1 <= action <= len(CLASSES)
    ]
    settings = FeatureConfig(
        "utd-mhad", LAYOUTS["kinect20-utd"], dimensions=3, depth_as_grey=True, crop_size=112
    )
    return Dataset(settings, CLASSES, clips, ("jfp", "jdp", "rgb"))
