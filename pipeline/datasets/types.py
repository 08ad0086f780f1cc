"""Dataset and clip descriptors, which refer to source files without reading them."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.config import FeatureConfig


@dataclass(frozen=True, slots=True)
class ClipSources:
    """Paths are `str`, which needs far less memory than `Path` in a list of 260,000 clips."""

    name: str  # the clip's key in a multi-clip pose file or directory
    poses: str | None = None
    video: str | None = None
    depth: str | None = None
    anchors: str | None = None  # 2D poses that position the patches, instead of `poses`
    estimate_poses: bool = False  # whether to estimate the poses from `video`


@dataclass(frozen=True, slots=True)
class ClipRange:
    """A time range of a video, in seconds, and the persons in it."""

    start: float = 0
    end: float | None = None
    track_ids: tuple[int, ...] | None = None  # track ids; None selects the range's main persons
    # Left, top, right and bottom of one person, in pixels. See `SourceReader.resolve_person`.
    box: tuple[float, float, float, float] | None = None


FULL_CLIP_RANGE = ClipRange()


@dataclass(frozen=True, slots=True)
class Clip:
    id: str
    label: str
    sources: ClipSources
    splits: str  # for example "xsub=train xview=test"
    subject: str = ""
    time_range: ClipRange = FULL_CLIP_RANGE
    exclusion_reason: str = ""  # nonempty if the dataset's metadata excludes the clip


@dataclass(frozen=True)
class Dataset:
    settings: FeatureConfig
    classes: tuple[str, ...]
    clips: list[Clip]
    modalities: tuple[str, ...]  # the modalities that can be extracted
    expected_errors: tuple[type[Exception], ...] = ()  # known per-clip failures of this dataset
    notes: tuple[str, ...] = ()  # messages for the user
    root: Path = Path()
    default_modalities: tuple[str, ...] = ("jfp",)
