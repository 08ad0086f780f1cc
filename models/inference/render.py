"""Rendering a video with skeleton and label overlays."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from models.inference.timeline import Segment
from pipeline.errors import JoloError
from pipeline.extraction.fingerprints import get_frame_source_path
from pipeline.features.source_reader import SourceReader
from pipeline.video.encoder import get_container_format, write_video
from pipeline.visualization.drawing import Canvas

_CHUNK_FRAME_COUNT = 300  # poses are interpolated one chunk at a time


def require_renderable(source_reader: SourceReader, output_path: Path) -> None:
    """Check the paths only. Loading poses here would precede `SourceReader.show_progress`."""
    get_container_format(output_path)  # validates the suffix
    sources = source_reader.sources
    if not (input_path := get_frame_source_path(sources, "rgb", source_reader.settings)):
        raise JoloError(f"{sources.name}: has no video")
    if output_path.resolve() == Path(input_path).resolve():
        raise JoloError(f"{output_path}: is the input video. Use another output path")


def render_video(source_reader: SourceReader, segments: Sequence[Segment], path: Path) -> None:
    require_renderable(source_reader, path)
    aligned_video = source_reader.get_aligned_video("rgb")
    timestamps, tracked = aligned_video.video.timestamps, aligned_video.tracked_poses

    def render_frames() -> Iterator[np.ndarray]:
        for index, frame in enumerate(aligned_video.video.read_frames()):
            time, chunk_offset = timestamps[index], index % _CHUNK_FRAME_COUNT
            if chunk_offset == 0:
                chunk = slice(index, index + _CHUNK_FRAME_COUNT)
                end_time = timestamps[chunk][-1]
                chunk_segments = [s for s in segments if s.start <= end_time and s.end > time]
                labeled_ids = [s.person for s in chunk_segments if s.person is not None]
                valid_ids = tracked.select_valid_tracks(aligned_video.get_pose_slice(chunk))
                track_ids = list(dict.fromkeys([*valid_ids, *labeled_ids]))
                keypoints = aligned_video.interpolate_keypoints(chunk, track_ids)
            active_segments = [s for s in chunk_segments if s.start <= time + 1e-3 < s.end]
            captions = {s.person: f"{s.label} {s.score:.0%}" for s in active_segments}
            canvas = Canvas(frame.to_rgb_array())
            for track_id, pose in zip(track_ids, keypoints[chunk_offset], strict=True):
                caption = f"#{track_id} {captions[track_id]}" if track_id in captions else ""
                canvas.draw_skeleton(pose, tracked.poses.layout, track_id, caption)
            canvas.draw_caption(captions.get(None, ""))
            yield np.asarray(canvas.image)

    write_video(path, render_frames(), timestamps)
