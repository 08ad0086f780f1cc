"""User-specified dataset options."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from pipeline.config import FeatureConfig
from pipeline.poses.layouts import Layout


@dataclass(frozen=True)
class DatasetOptions:
    root: Path
    poses: Path | None = None  # a directory of pose files, or one annotation pickle
    layout: str | Layout | None = None  # or a built-in layout's name or a layout file's path
    pose_size: tuple[int, int] | None = None
    fps: float | None = None
    patch_size: float | None = None
    patch_scale: float | None = None
    patch_smoothing: float | None = None
    keep_mean_flow: bool | None = None
    crop_size: int | None = None
    flow: str | None = None
    estimator: str | None = None

    def apply_to(self, settings: FeatureConfig) -> FeatureConfig:
        names = {field.name for field in fields(settings)} - {"layout"}
        overrides = {
            name: value for name in names if (value := getattr(self, name, None)) is not None
        }
        return replace(settings, **overrides)
