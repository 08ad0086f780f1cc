"""Northwestern-UCLA (Wang, Nie, Xia, Wu and Zhu 2014), from the `all_sqe` JSON skeletons."""

import re

from pipeline.config import FeatureConfig
from pipeline.datasets.options import DatasetOptions
from pipeline.datasets.types import Clip, ClipSources, Dataset
from pipeline.poses.layouts import LAYOUTS
from pipeline.utils.files import walk_directory

CLASSES = {
    1: "pick up with one hand", 2: "pick up with two hands", 3: "drop trash", 4: "walk around",
    5: "sit down", 6: "stand up", 8: "donning", 9: "doffing", 11: "throw", 12: "carry",
}  # fmt: skip
_FILE_PATTERN = re.compile(r"(a(\d+)_(s\d+)_e\d+_v(\d+))\.json")


def load_nw_ucla(options: DatasetOptions) -> Dataset:
    clips = {
        match[1]: Clip(
            match[1],
            CLASSES[int(match[2])],
            ClipSources(match[1], poses=f"{directory}/{match[0]}"),
            "xview=test" if int(match[4]) == 3 else "xview=train",
            subject=match[3],
        )
        for directory, _, files in walk_directory(options.root)
        for match in map(_FILE_PATTERN.fullmatch, files)
        if match and int(match[2]) in CLASSES
    }
    settings = FeatureConfig("nw-ucla", LAYOUTS["kinect20"], dimensions=3)
    return Dataset(settings, tuple(CLASSES.values()), list(clips.values()), ())
