"""The backbone contract, and the registry that `--backbone` selects from."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from models.recipes import OptimizationConfig, SkeletonInputConfig
from pipeline.errors import JoloError
from pipeline.poses.layout_file import find_layout
from pipeline.poses.layouts import Layout


@dataclass(frozen=True)
class BackboneConfig:
    layout: Layout
    in_channels: int
    class_count: int
    person_count: int
    count_absent: bool
    dropout: float
    blocks: tuple[tuple[int, int], ...] | None = None  # (width, stride); None: the backbone's own
    norm_per_person: bool = False  # if False, the backbone decides


class Backbone(nn.Module):
    """`forward` maps (clips, persons, frames, joints, channels) to (clips, classes) logits.

    An absent person is all zeros. Training on CUDA sets `person_capacity` to the most persons that
    a batch has, so that a backbone can skip absent ones with shapes that do not depend on the data.
    """

    person_capacity: int | None = None

    def init_weights(self, *, has_pose_scores: bool) -> None:
        """Apply `initialisation: quick`. Pose scores, if any, are the last of three channels."""


@dataclass(frozen=True)
class PublishedRecipe:
    """A backbone's published training configuration, used by the `paper` recipe."""

    schedule: OptimizationConfig
    skeleton: SkeletonInputConfig
    dropout: float = 0


type BackboneBuilder = Callable[[BackboneConfig], Backbone]


@dataclass(frozen=True)
class BackboneEntry:
    build: BackboneBuilder
    paper: PublishedRecipe | None
    kinetics_paper: PublishedRecipe | None


BACKBONES: dict[str, BackboneEntry] = {}


def register_backbone[Builder: BackboneBuilder](
    name: str, paper: PublishedRecipe | None = None, kinetics_paper: PublishedRecipe | None = None
) -> Callable[[Builder], Builder]:
    """Decorate a function or class that builds a Backbone from a BackboneConfig."""

    def register_builder(build: Builder) -> Builder:
        if name in BACKBONES:
            raise ValueError(f"backbone {name!r} is already registered")
        BACKBONES[name] = BackboneEntry(build, paper, kinetics_paper or paper)
        return build

    return register_builder


def get_backbone_entry(name: str) -> BackboneEntry:
    if name not in BACKBONES:
        raise JoloError(f"unknown backbone {name!r}; expected one of {', '.join(BACKBONES)}")
    return BACKBONES[name]


def build_backbone(
    name: str,
    *,
    layout: str | Path | Layout,
    in_channels: int,
    classes: int,
    persons: int = 2,
    count_absent: bool = False,
    dropout: float = 0,
    blocks: tuple[tuple[int, int], ...] | None = None,
    norm_per_person: bool = False,
) -> Backbone:
    """Build a registered backbone. The built-in ones skip absent persons.

    With `count_absent`, the published networks pad the input to `persons` and include absent
    persons in the average, as their original code does.
    """
    entry, layout = get_backbone_entry(name), find_layout(layout)
    return entry.build(
        BackboneConfig(
            layout, in_channels, classes, persons, count_absent, dropout, blocks, norm_per_person
        )
    )
