"""Lazy loading of one video's sources: tracked poses, skeletons and pose-aligned frames."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pipeline.config import FeatureConfig
from pipeline.datasets.types import ClipRange, ClipSources
from pipeline.errors import JoloError, NoPersonError, VideoError
from pipeline.features.alignment import (
    PoseAlignedVideo,
    align_poses_to_frames,
    get_frame_slice,
    select_main_tracks,
)
from pipeline.features.pose_validation import (
    require_matching_frame_rate,
    require_matching_frame_size,
)
from pipeline.poses.estimators.cache import load_or_estimate_poses
from pipeline.poses.estimators.record import require_current_poses
from pipeline.poses.formats.options import PoseReadOptions
from pipeline.poses.formats.reader import read_poses
from pipeline.poses.layouts import Layout
from pipeline.poses.track_matching import match_track
from pipeline.poses.track_selection import TrackedPoses
from pipeline.video.decoders import open_video
from pipeline.video.depth import open_depth
from pipeline.video.frame import VideoDecoder

if TYPE_CHECKING:
    from pipeline.video.nvdec import NvdecReader


@dataclass(frozen=True)
class DecoderOptions:
    reader: str = "av"
    nvdec: "NvdecReader | None" = None


@dataclass(frozen=True)
class Skeleton:
    joints: np.ndarray  # (frames, persons, joints, xyz or xy and score), NaN where missing
    frame_size: tuple[int, int]  # of 2D joints; (0, 0) if unknown


class SourceReader:
    """Loads each source of a video on first access, and caches it."""

    def __init__(
        self,
        sources: ClipSources,
        settings: FeatureConfig,
        decoder_options: DecoderOptions = DecoderOptions(),
        pose_layout: Layout | None = None,  # of files that declare none; default: the skeletons'
    ) -> None:
        self.sources, self.settings, self._decoder_options = sources, settings, decoder_options
        self._pose_layout = pose_layout or (None if settings.anchor_poses else settings.layout)
        self._alignments: dict[Path, np.ndarray | VideoError] = {}  # of `tracked_poses`, by video

    @cached_property
    def video(self) -> VideoDecoder:
        if self.sources.video is None:
            raise VideoError(f"{self.sources.name}: has no video")
        reader, nvdec = self._decoder_options.reader, self._decoder_options.nvdec
        return open_video(Path(self.sources.video), reader, self.settings.fps, nvdec)

    @cached_property
    def tracked_poses(self) -> TrackedPoses:
        if self.sources.estimate_poses:
            poses = load_or_estimate_poses(self.video, self.settings.estimator)
            return TrackedPoses.from_poses(poses)
        if self.sources.poses and self.sources.video:
            require_current_poses(Path(self.sources.poses), Path(self.sources.video))
        return self._read_poses(self.sources.poses, use_pose_size=not self.settings.anchor_poses)

    def show_progress(self) -> None:
        """Show a progress bar for each pass over the video, pose estimation included."""
        from tqdm import tqdm

        if video := self._readable_video:
            bar = partial(tqdm, total=len(video.timestamps), unit="frame", leave=False, delay=1)
            self.video = replace(video, read_frames=lambda: iter(bar(video.read_frames())))

    def _read_poses(self, path: str | None, use_pose_size: bool) -> TrackedPoses:
        if path is None:
            raise JoloError(f"{self.sources.name}: has no pose file")
        size = self.settings.pose_size if use_pose_size else None
        read_options = PoseReadOptions(self._pose_layout, size, self.sources.name)
        return TrackedPoses.from_poses(read_poses(Path(path), read_options))

    def get_aligned_video(self, modality: str) -> PoseAlignedVideo:
        return self._depth_video if self.settings.reads_depth(modality) else self._color_video

    @cached_property
    def _color_video(self) -> PoseAlignedVideo:
        settings, sources, video = self.settings, self.sources, self.video
        if settings.anchor_poses:
            tracked = self._read_poses(sources.anchors, True)
            require_matching_frame_size(video, tracked, strict=False)
            positions = align_poses_to_frames(video, tracked, settings)
        else:
            tracked, positions = self.tracked_poses, self._align_poses(video)
        size = settings.patch_size
        if size and settings.patch_frame_height:
            size *= min(video.size) / settings.patch_frame_height
        return PoseAlignedVideo(video, tracked, positions, False, size, settings)

    def _align_poses(self, video: VideoDecoder) -> np.ndarray:
        """Return each frame's pose index, or raise VideoError if the poses do not match `video`."""
        if video.path not in self._alignments:  # errors too, because a check may decode frames
            tracked = self.tracked_poses
            try:
                self._alignments[video.path] = align_poses_to_frames(video, tracked, self.settings)
                if not self.settings.depth_as_grey:
                    require_matching_frame_size(video, tracked, strict=True)
                    if tracked.poses.omits_empty_frames:
                        require_matching_frame_rate(video, tracked)
            except VideoError as error:
                self._alignments[video.path] = error
        if isinstance(result := self._alignments[video.path], VideoError):
            raise result
        return result

    @cached_property
    def _depth_video(self) -> PoseAlignedVideo:
        if self.sources.depth is None:
            raise VideoError(f"{self.sources.name}: has no depth frames")
        size = self.settings.patch_size if self.settings.depth_as_grey else None
        video = open_depth(Path(self.sources.depth))
        positions = align_poses_to_frames(video, self.tracked_poses, self.settings)
        return PoseAlignedVideo(video, self.tracked_poses, positions, True, size, self.settings)

    def _get_pose_slice(self, time_range: ClipRange) -> slice:
        if time_range.start or time_range.end:
            return get_frame_slice(time_range, self.pose_timestamps)
        return slice(None)

    def resolve_person(self, time_range: ClipRange) -> ClipRange:
        """Validate the track or box of a dataset's clip, and replace a box by its track."""
        if not (time_range.track_ids or time_range.box):
            return time_range
        try:
            tracked, frames = self.tracked_poses, self._get_pose_slice(time_range)
        except NoPersonError as error:  # whole frames cannot substitute for the selected person
            raise JoloError(f"{error}, so no track matches") from error
        [track_id] = time_range.track_ids or [None]
        track_id = match_track(tracked, frames, self.video_size, track_id, time_range.box)
        return replace(time_range, track_ids=(track_id,), box=None)

    def get_skeleton(self, time_range: ClipRange) -> Skeleton:
        settings, tracked = self.settings, self.tracked_poses
        # The skeletons of public datasets are valid without their videos.
        is_published = settings.dataset != "custom" and (
            settings.dimensions == 3 or (settings.poses_by_time and tracked.poses.nominal_fps)
        )
        if not is_published and self._readable_video:
            self._align_poses(self._readable_video)
        frames = self._get_pose_slice(time_range)
        track_ids = select_main_tracks(tracked, frames, time_range)
        poses = tracked.select_tracks(frames, track_ids).convert_layout(settings.layout)
        if settings.dimensions == 3:
            if poses.keypoints_3d is None:
                raise JoloError(f"{self.sources.name}: expected 3D poses, got 2D poses")
            return Skeleton(poses.keypoints_3d, (0, 0))
        if poses.frame_size is None and self.video_size:
            poses = poses.rescale_to_frame(self.video_size)
        size = settings.skeleton_size or self.video_size or poses.frame_size or (0, 0)
        keypoints = poses.rescale_to_frame(size).keypoints
        if keypoints is None:
            raise JoloError(f"{self.sources.name}: expected 2D poses, got only 3D poses")
        scores = 1 if poses.scores is None else poses.scores[..., None]
        scores = np.where(np.isnan(keypoints[..., :1]), np.nan, scores)
        return Skeleton(np.concatenate([keypoints, scores], axis=-1, dtype=np.float32), size)

    @cached_property
    def pose_timestamps(self) -> np.ndarray:
        """The timestamp of each pose frame, in seconds."""
        if self.settings.depth_as_grey and self.sources.depth:
            video = self._depth_video.video
        elif self.sources.video:
            video = self._readable_video or self.video  # which raises the cause
        else:
            poses = self.tracked_poses.poses
            return np.arange(len(poses)) / (poses.nominal_fps or self.settings.fps)
        positions = self._align_poses(video)
        return np.interp(np.arange(int(positions[-1]) + 1), positions, video.timestamps)

    @property
    def video_size(self) -> tuple[int, int] | None:
        return self._readable_video.size if self._readable_video else None

    @cached_property
    def _readable_video(self) -> VideoDecoder | None:
        """The video, or None if it cannot be opened, which must not fail the skeleton modality."""
        with suppress(JoloError):
            return self.video
        if self.sources.video and self._decoder_options.reader != "av":
            with suppress(JoloError):  # decord refuses some valid videos
                return open_video(Path(self.sources.video))
        return None
