"""Opening a video with a run's feature settings, and its features. Does not import PyTorch."""

from collections.abc import Set
from dataclasses import replace
from pathlib import Path

from pipeline.config import SKELETON, FeatureConfig
from pipeline.datasets.discovery import resolve_sources
from pipeline.datasets.types import FULL_CLIP_RANGE, ClipSources
from pipeline.errors import JoloError
from pipeline.features.extract import FeatureRequest, extract_features
from pipeline.features.source_reader import SourceReader
from pipeline.features.types import Features
from pipeline.flow.batch import FlowSolver
from pipeline.poses.layout_file import find_layout
from pipeline.poses.layouts import Layout

PathLike = str | Path


def open_files(
    settings: FeatureConfig,
    video: PathLike,
    poses: PathLike | None,
    layout: str | None,
    pose_size: tuple[int, int] | None,
    depth: PathLike | None,
    anchors: PathLike | None,
) -> SourceReader:
    """The parameters are those of `Recognizer.open`."""
    sources = resolve_sources(Path(video), Path(poses) if poses else None)
    if settings.depth_as_grey:
        sources = replace(sources, video=None, depth=sources.video)
    if depth:
        sources = replace(sources, depth=str(depth))
    if anchors:
        sources = replace(sources, anchors=str(anchors))
    return open_sources(settings, sources, layout, pose_size)


def open_sources(
    settings: FeatureConfig,
    sources: ClipSources,
    layout: str | Layout | None,
    pose_size: tuple[int, int] | None,
) -> SourceReader:
    video = sources.video or sources.depth or sources.poses
    if sources.estimate_poses and settings.dimensions == 3:
        raise JoloError(
            f"{video}: this run was trained on 3D {settings.layout.name} skeletons, which "
            "cannot be estimated from video. Pass them with --poses"
        )
    if settings.pose_size and not pose_size and not sources.estimate_poses:
        raise JoloError(
            f"{video}: the run's pose size is {'x'.join(map(str, settings.pose_size))}. "
            "Pass the frame size of these poses with --pose-size"
        )
    settings = replace(settings, pose_size=pose_size)
    return SourceReader(sources, settings, pose_layout=find_layout(layout) if layout else None)


def select_modalities(reader: SourceReader, modalities: Set[str]) -> tuple[str, ...]:
    """Return `modalities`, or only the skeleton for poses that have no video."""
    if reader.sources.video is None and reader.sources.depth is None and SKELETON in modalities:
        return (SKELETON,)
    return tuple(modalities)


def extract_clip_features(
    reader: SourceReader, modalities: Set[str], solver: FlowSolver
) -> Features:
    request = FeatureRequest(FULL_CLIP_RANGE, select_modalities(reader, modalities))
    [features] = extract_features(reader, [request], solver)
    return features
