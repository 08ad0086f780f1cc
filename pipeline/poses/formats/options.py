"""Options and checks for metadata that a pose file may omit: its layout and its units."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.errors import JoloError
from pipeline.poses.layouts import LAYOUTS, Layout
from pipeline.poses.sequence import NORMALIZED_FRAME_SIZE, PoseSequence

# Joint counts that identify one layout in any 2D format. 25 is ambiguous: BODY_25 or Kinect.
LAYOUTS_BY_JOINT_COUNT = {17: "coco17", 18: "openpose18", 26: "halpe26", 33: "mediapipe33"}


@dataclass(frozen=True)
class PoseReadOptions:
    layout: Layout | None = None  # for files that do not specify a layout
    frame_size: tuple[int, int] | None = None  # overrides the file's frame size
    name: str = ""  # the clip's key in a multi-clip file


def resolve_layout(
    path: Path,
    joint_count: int,
    options: PoseReadOptions,
    default_layouts: Mapping[int, str] = LAYOUTS_BY_JOINT_COUNT,
) -> Layout:
    if options.layout and len(options.layout.joints) == joint_count:
        return options.layout
    if joint_count in default_layouts:
        return LAYOUTS[default_layouts[joint_count]]
    candidates = [name for name, layout in LAYOUTS.items() if len(layout.joints) == joint_count]
    raise JoloError(
        f"{path}: cannot infer the layout from {joint_count} joints. "
        f"Pass --layout with {' or '.join([*candidates, 'a layout file'])}"
    )


def require_plausible_units(
    path: Path, poses: PoseSequence, normalized_remedy: str = "pass --pose-size 1x1"
) -> None:
    if poses.keypoints is None or not poses.keypoints.size:
        return
    maximum = np.fmax.reduce(poses.keypoints, axis=None)
    if maximum <= 2 and poses.frame_size != NORMALIZED_FRAME_SIZE:
        raise JoloError(
            f"{path}: expected pixel coordinates, but the maximum is {maximum:.2g}. "
            f"If they are normalized to [0, 1], {normalized_remedy}"
        )
    if maximum > 8 and poses.frame_size == NORMALIZED_FRAME_SIZE:
        raise JoloError(
            f"{path}: expected coordinates in [0, 1], but the maximum is {maximum:.0f}. "
            "If they are pixels, pass --pose-size WIDTHxHEIGHT"
        )
