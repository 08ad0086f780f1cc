"""The dataset registry. Each loader lists a dataset's clips, classes and splits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pipeline.datasets import custom, jhmdb, kinetics, ntu, nw_ucla, utd_mhad
from pipeline.datasets.options import DatasetOptions
from pipeline.datasets.pose_sources import require_unique_pose_sources
from pipeline.datasets.types import Dataset
from pipeline.errors import JoloError

DATASETS: dict[str, Callable[[DatasetOptions], Dataset]] = {
    "ntu60": partial(ntu.load_ntu, class_count=60),
    "ntu120": partial(ntu.load_ntu, class_count=120),
    "kinetics400": kinetics.load_kinetics,
    "utd-mhad": utd_mhad.load_utd_mhad,
    "nw-ucla": nw_ucla.load_nw_ucla,
    "jhmdb": jhmdb.load_jhmdb,
    "custom": custom.load_custom,
}


def load_dataset(name: str, options: DatasetOptions) -> Dataset:
    """Return the dataset with its clips sorted by id and `options` applied to its settings."""
    for path in (options.root, options.poses):
        if path is not None and not path.exists():
            raise JoloError(f"{path}: no such file or directory. Check --root and --poses")
    if options.poses and name not in ("ntu60", "ntu120", "jhmdb", "custom"):
        raise JoloError(f"dataset {name} includes its poses. Remove --poses")
    if options.layout and name not in ("jhmdb", "custom"):
        raise JoloError(f"dataset {name} has a fixed layout. Remove --layout")
    # Paths must be absolute: workers on other machines have different working directories.
    poses = options.poses and options.poses.absolute()
    dataset = DATASETS[name](replace(options, root=options.root.absolute(), poses=poses))
    if not dataset.clips:
        raise JoloError(f"{options.root}: contains no clips of {name}. See docs/datasets.md")
    clips = sorted(dataset.clips, key=lambda clip: clip.id)
    require_unique_pose_sources(clips)
    settings = options.apply_to(dataset.settings)
    return replace(dataset, clips=clips, settings=settings, root=options.root)
