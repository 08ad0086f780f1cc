"""Recipes: how inputs are prepared, how networks are trained and how they are fused.

A key missing from a stored run takes the field's default, so a new field's default must preserve
the existing behavior.
"""

import reprlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from pipeline.errors import JoloError

PositiveInt = Annotated[int, Field(ge=1, strict=True)]
NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]
UnitIntervalFloat = Annotated[float, Field(ge=0, lt=1)]
_STRICT = ConfigDict(extra="forbid")
LARGE_DATASET_CLIP_COUNT = 5000  # training clips


@dataclass(frozen=True, config=_STRICT)
class OptimizationConfig:
    """`epochs` and `batch_size` of None are derived from the training clip count."""

    epochs: Annotated[int, Field(ge=0, strict=True)] | None = None
    batch_size: PositiveInt | None = None  # global, over all GPUs
    optimizer: Literal["sgd", "adamw"] = "adamw"
    learning_rate: NonNegativeFloat = 0.006
    weight_decay: NonNegativeFloat = 0.1
    warmup: UnitIntervalFloat = 0.05  # fraction of the schedule
    steps: tuple[PositiveInt, ...] | None = None  # epochs of tenfold rate decay; None: cosine
    label_smoothing: UnitIntervalFloat = 0.1


@dataclass(frozen=True, config=_STRICT)
class SkeletonInputConfig:
    frames: PositiveInt | None = None  # None: derived from the median clip length
    sampling: Literal["uniform", "pad", "loop", "pyskl"] = "uniform"
    pace: UnitIntervalFloat = 0  # weight of cumulative motion, versus time, in uniform sampling
    window: PositiveInt | None = None  # frame count of the training crop of a padded or looped clip
    crop: UnitIntervalFloat = 0.5  # maximum fraction of a clip that the temporal crop removes
    normalisation: Literal["body", "raw", "agcn", "pyskl", "unit"] = "body"
    rotation: NonNegativeFloat = 0.3  # maximum radians about each axis
    turn: NonNegativeFloat = 0  # maximum radians about the vertical axis, if above `rotation`
    scale: UnitIntervalFloat = 0.2
    posture: NonNegativeFloat = 0  # standard deviation of each bone's offset, in bone lengths
    vigour: UnitIntervalFloat = 0  # maximum relative change of the motion amplitude
    # Horizontally flip half of the training samples, and every second view. None: if that is safe.
    mirror: bool | None = False
    drift: bool = False  # ST-GCN's random move
    views: PositiveInt = 1  # uniform samples per clip whose logits inference averages


@dataclass(frozen=True, config=_STRICT)
class PatchInputConfig:
    frames: PositiveInt | None = None
    sampling: Literal["uniform", "loop"] = "uniform"
    crop: UnitIntervalFloat = 0.3
    fold_flow: bool = False  # u and v as time steps, as in the paper, and not as channels
    # Maximum training rotation (radians), relative zoom and translation (half patch sizes).
    jitter: UnitIntervalFloat = 0.45
    mirror: bool | None = False  # as for skeletons
    mean_channels: bool = False  # append the patch's mean flow, if the shards keep it
    squash: bool = True  # compress flow outliers with asinh
    views: PositiveInt = 1


@dataclass(frozen=True, config=_STRICT)
class VideoInputConfig:
    encoder: Annotated[str, Field(pattern=r"^resnet\w+(\.\w+)?$")] = "resnet18.a1_in1k"
    pretrained: bool = True
    frames: PositiveInt = 16
    size: Annotated[int, Field(ge=32)] | None = None  # None: as stored
    hidden: PositiveInt = 128  # channels of the ConvLSTM
    shift: UnitIntervalFloat = 0.15  # maximum fraction of the size that the random crop removes


@dataclass(frozen=True, config=_STRICT)
class AppearanceConfig:
    encoder: str = "microsoft/xclip-base-patch32"  # a hub name or a directory
    revision: str | None = None  # None: the cached or latest one, which the run then records
    views: Annotated[tuple[Literal["frame", "person"], ...], Field(min_length=1)] = ("person",)
    penalty: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.15  # L2, of the linear head
    feature_count: PositiveInt | None = None  # of one clip's embedding; set by training


@dataclass(frozen=True, config=_STRICT)
class Recipe:
    schedule: OptimizationConfig = OptimizationConfig()
    video_schedule: OptimizationConfig = OptimizationConfig(
        epochs=30, batch_size=16, learning_rate=1e-3, weight_decay=0.05
    )
    skeleton: SkeletonInputConfig = SkeletonInputConfig()
    patches: PatchInputConfig = PatchInputConfig()
    video: VideoInputConfig = VideoInputConfig()
    appearance: AppearanceConfig = AppearanceConfig()
    # (width, temporal stride) per block of a graph backbone; None: the backbone's own.
    blocks: Annotated[tuple[tuple[PositiveInt, PositiveInt], ...], Field(min_length=1)] | None = (
        None
    )
    norm_per_person: bool = False  # separate input statistics per person, in every graph backbone
    dropout: UnitIntervalFloat = 0
    initialisation: Literal["quick", "published"] = "quick"
    count_absent: bool = False  # include absent persons in the average, as published networks do
    fusion: Literal["calibrated", "fitted", "branches", "equal"] = "fitted"
    holdout: UnitIntervalFloat = 0.1  # fraction of the training clips that fits the fusion weights
    # Fraction of the schedule after which training includes the holdout clips.
    holdout_until: Annotated[float, Field(gt=0, lt=1)] = 0.7
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = "auto"
    compile: bool = False


# Values shared by the backbones' published recipes.
PUBLISHED_SGD = OptimizationConfig(
    optimizer="sgd", learning_rate=0.1, weight_decay=1e-4, warmup=0, label_smoothing=0
)
PADDED_SKELETON = SkeletonInputConfig(frames=300, sampling="pad", crop=0, rotation=0, scale=0)
KINETICS_SKELETON = replace(PADDED_SKELETON, window=150, drift=True)


def apply_overrides(recipe: Recipe, overrides: dict[str, Any], source: str | Path) -> Recipe:
    values = asdict(recipe)
    for key, value in overrides.items():
        is_section = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = values[key] | value if is_section else value
    try:
        return TypeAdapter(Recipe).validate_python(values)
    except ValidationError as error:
        details = error.errors()[0]
        key = ".".join(map(str, details["loc"]))
        reason = f"{details['msg'].lower()}, got {reprlib.repr(details['input'])}"
        reason = "unknown key" if "unexpected" in details["type"] else reason
        raise JoloError(f"{source}: {key}: {reason}. See docs/training.md for the keys") from error


def resolve_recipe_defaults(recipe: Recipe, clip_count: int, median_frame_count: float) -> Recipe:
    """Derive unset epoch, batch and frame counts from the training clips' count and length."""
    is_large = clip_count >= LARGE_DATASET_CLIP_COUNT
    batch_size = 16 if not is_large else 64 if clip_count < 100_000 else 128

    def resolve_schedule(schedule: OptimizationConfig) -> OptimizationConfig:
        default_epochs = min(max(60 if is_large else 100, round(2000 / clip_count**0.5)), 150)
        epochs = default_epochs if schedule.epochs is None else schedule.epochs
        return replace(schedule, epochs=epochs, batch_size=schedule.batch_size or batch_size)

    def round_frame_count(frame_count: float) -> int:
        return int(min(max(8 * round(frame_count / 8), 16), 64 if is_large else 24))

    patch_frame_count = round_frame_count(median_frame_count / 2)
    # A small dataset gains more accuracy from additional epochs than from additional frames.
    pose_frame_count = round_frame_count(median_frame_count) if is_large else patch_frame_count
    return replace(
        recipe,
        schedule=resolve_schedule(recipe.schedule),
        video_schedule=resolve_schedule(recipe.video_schedule),
        skeleton=replace(recipe.skeleton, frames=recipe.skeleton.frames or pose_frame_count),
        patches=replace(recipe.patches, frames=recipe.patches.frames or patch_frame_count),
    )
