"""Previews of a clip, overlaid with its skeletons, track ids, patch boxes and flow."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.datasets.custom import create_custom_settings
from pipeline.datasets.discovery import remove_suffix, resolve_sources
from pipeline.datasets.options import DatasetOptions
from pipeline.datasets.types import FULL_CLIP_RANGE, ClipRange, Dataset
from pipeline.errors import JoloError
from pipeline.features.extract import FeatureRequest, extract_features
from pipeline.features.frame_sampling import sample_frame_indices
from pipeline.features.source_reader import SourceReader
from pipeline.flow.solvers import build_solver
from pipeline.poses.estimators import DEFAULT_ESTIMATOR, get_estimator
from pipeline.poses.layout_file import find_layout
from pipeline.utils.files import create_atomic_path
from pipeline.video.encoder import get_container_format, write_video
from pipeline.visualization.drawing import Canvas, colorize_flow

_IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_PANEL_COUNT = 4
_PANEL_SIZE = 480  # pixels


def open_dataset_clip(dataset: Dataset, clip_id: str) -> tuple[SourceReader, ClipRange]:
    for clip in dataset.clips:
        if clip.id in (clip_id, remove_suffix(clip_id)):
            return SourceReader(clip.sources, dataset.settings), clip.time_range
    raise JoloError(f"{clip_id}: no such video or clip id. The first id is {dataset.clips[0].id}")


def open_single_video(options: DatasetOptions) -> tuple[SourceReader, ClipRange]:
    """Open the video at `options.root` with the settings of a custom dataset."""
    layout = find_layout(
        options.layout or get_estimator(options.estimator or DEFAULT_ESTIMATOR).layout
    )
    settings = options.apply_to(create_custom_settings("custom", layout, dimensions=2))
    return SourceReader(resolve_sources(options.root, options.poses), settings), FULL_CLIP_RANGE


def write_preview(source_reader: SourceReader, time_range: ClipRange, path: Path) -> None:
    """Write a video or, if `path` has an image suffix, four frames cropped to the persons."""
    image_format = _IMAGE_FORMATS.get(path.suffix.lower())
    if not image_format:
        get_container_format(path)  # validates the suffix
    settings, aligned_video = source_reader.settings, source_reader.get_aligned_video("jfp")
    video = aligned_video.video
    if path.resolve() == video.path.resolve():
        raise JoloError(f"{path}: is the input video. Use another output path")
    time_range = source_reader.resolve_person(time_range)
    solver = build_solver(settings.flow, settings.solver, None)
    [features] = extract_features(source_reader, [FeatureRequest(time_range, ("jfp",))], solver)
    if features.errors:
        raise features.errors["jfp"]
    flow = features.arrays["jfp"].astype(np.float32)
    max_magnitude = max(float(np.percentile(np.linalg.norm(flow, axis=-1), 99)), 1)
    frames, keypoints = aligned_video.get_clip_keypoints(time_range)
    tracked = aligned_video.tracked_poses
    person_count = len(tracked.select_valid_tracks(aligned_video.get_pose_slice(frames)))
    sampled_indices, anchors = sample_frame_indices(keypoints.timestamps), keypoints.patch_centers

    origin, extent = np.zeros(2, int), np.array(video.size)
    if image_format and (time_range.track_ids or person_count <= anchors.shape[1]):
        points, margin = anchors.reshape(-1, 2), 1.5 * keypoints.resolved_patch_size
        origin = (np.nanmin(points, axis=0) - margin).clip(0).astype(int)
        extent = np.minimum(np.nanmax(points, axis=0) + margin, extent).astype(int) - origin
    (left, top), (right, bottom) = origin, origin + extent
    scale = _PANEL_SIZE / extent.max() if image_format else max(_PANEL_SIZE / extent.min(), 1)
    panel_pairs = ((np.arange(_PANEL_COUNT) + 0.5) * len(flow) / _PANEL_COUNT).astype(int)

    def render_frames() -> Iterator[np.ndarray]:
        for index, frame in enumerate(islice(video.read_frames(), frames.start, frames.stop)):
            if image_format and index not in sampled_indices[panel_pairs]:
                continue
            canvas = Canvas(frame.to_rgb_array()[top:bottom, left:right], scale)
            pair_index = np.searchsorted(sampled_indices, index, side="right") - 1
            for person, joint in np.argwhere(~np.isnan(anchors[index, ..., 0])):
                colors = None
                if pair_index < len(flow):
                    colors = colorize_flow(flow[pair_index, person, joint], max_magnitude)
                center = anchors[index, person, joint] - origin
                canvas.draw_patch(center, keypoints.resolved_patch_size, colors)
            frame_slice = slice(frames.start + index, frames.start + index + 1)
            slots = tracked.track_ids[aligned_video.get_pose_slice(frame_slice)]
            track_ids = np.unique(slots[slots >= 0]).tolist()
            [poses] = aligned_video.interpolate_keypoints(frame_slice, track_ids)
            for track_id, pose in zip(track_ids, poses, strict=True):
                canvas.draw_skeleton(pose - origin, tracked.poses.layout, track_id, f"#{track_id}")
            canvas.draw_caption(f"frame {frames.start + index}")
            yield np.asarray(canvas.image)

    if image_format:
        with create_atomic_path(path) as temporary_path:
            Image.fromarray(np.hstack(list(render_frames()))).save(temporary_path, image_format)
    else:
        write_video(path, render_frames(), keypoints.timestamps)
