"""Dataset validation before extraction: unusable clips and the estimated shard size."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from tqdm import tqdm

from pipeline.config import MODALITIES, SCENE_FRAME_SIZE, FeatureConfig
from pipeline.datasets.types import Clip, ClipSources, Dataset
from pipeline.errors import JoloError, NoPersonError
from pipeline.extraction.fingerprints import get_frame_source_path
from pipeline.flow.config import POOLED_PATCH_SIZE
from pipeline.poses.estimators import get_estimator
from pipeline.utils.digests import get_file_signature
from pipeline.utils.process_pool import WorkerPool, count_usable_cores

_BYTES_PER_CROP_PIXEL = 16 * 0.2  # 16 JPEG frames at 0.2 bytes per pixel


@dataclass
class DatasetCheckResult:
    errors: dict[str, str] = field(default_factory=dict)  # by clip id
    no_person_ids: list[str] = field(default_factory=list)  # in the sampled frames
    no_video_count: int = 0  # clips with no video
    pose_estimation_count: int = 0  # clips with no poses yet
    frame_count: int = 0  # the frame count of the clips that have poses
    pose_frame_count: int = 0
    estimated_bytes: int = 0  # the estimated shard size

    def add(self, other: "DatasetCheckResult") -> None:
        self.errors |= other.errors
        for name in vars(self).keys() - {"errors"}:
            setattr(self, name, getattr(self, name) + getattr(other, name))


@dataclass(frozen=True)
class _ClipChecker:
    settings: FeatureConfig
    modalities: tuple[str, ...]
    decode: bool

    def __call__(self, clips: list[Clip]) -> DatasetCheckResult:
        """Check `clips`, which share one video."""
        import numpy as np

        from pipeline.diagnostics.pose_sampling import find_clips_without_person
        from pipeline.features.alignment import get_frame_slice
        from pipeline.features.frame_sampling import sample_frame_indices
        from pipeline.features.source_reader import SourceReader

        result, sources, settings = DatasetCheckResult(), clips[0].sources, self.settings
        source_reader = SourceReader(sources, settings)
        paths = {m: get_frame_source_path(sources, m, settings) for m in self.modalities}
        available = [m for m, path in paths.items() if path and get_file_signature(path)]
        decoded_paths = set()
        if sources.estimate_poses and self.decode:
            no_person_ids = find_clips_without_person(
                source_reader.video, clips, settings.estimator
            )
            if "frames" in self.modalities:
                result.no_person_ids = no_person_ids
            else:
                result.errors = dict.fromkeys(no_person_ids, "no person in the sampled frames")
            decoded_paths.add(source_reader.video.path)
        for clip in clips:
            try:
                videos = {}
                if sources.estimate_poses:
                    videos = dict.fromkeys(available or ["jfp"], source_reader.video)
                    result.pose_estimation_count += 1
                    person_count = 1
                else:
                    time_range = source_reader.resolve_person(clip.time_range)
                    joints = source_reader.get_skeleton(time_range).joints
                    person_count = joints.shape[1]
                    result.frame_count += len(joints)
                    result.pose_frame_count += int((~np.isnan(joints)).any(axis=(1, 2, 3)).sum())
                    result.estimated_bytes += joints.nbytes
                    result.no_video_count += len(available) < len(paths)
                    for modality in available:
                        aligned_video = source_reader.get_aligned_video(modality)
                        _, keypoints = aligned_video.get_clip_keypoints(time_range)
                        _ = keypoints.resolved_patch_size  # raises if it is undetermined
                        videos[modality] = aligned_video.video
                for modality, video in videos.items():
                    frames = get_frame_slice(clip.time_range, video.timestamps)
                    sample_count = len(sample_frame_indices(video.timestamps[frames]))
                    if sample_count < 2:
                        raise JoloError(f"{video.path}: too short for two frames 1/15 s apart")
                    result.estimated_bytes += self._estimate_bytes(
                        modality, sample_count * person_count
                    )
                    if self.decode and video.path not in decoded_paths:
                        for frame in video.read_frames():
                            frame.crop_gray(np.zeros((1, 2), np.int64), 1)  # loads lazy images
                        decoded_paths.add(video.path)
            except JoloError as error:
                if isinstance(error, NoPersonError) and "frames" in available:
                    result.no_person_ids.append(clip.id)
                    continue
                result.errors[clip.id] = str(error)
        return result

    def _estimate_bytes(self, modality: str, pose_count: int) -> int:
        spec = MODALITIES[modality]
        if not spec.patch_channel_count:
            size = self.settings.crop_size if modality == "rgb" else SCENE_FRAME_SIZE
            return math.ceil(_BYTES_PER_CROP_PIXEL * size**2)
        patch_bytes = POOLED_PATCH_SIZE**2 * spec.patch_channel_count * spec.patch_value_bytes
        return pose_count * len(self.settings.layout.anchor_layout.joints) * patch_bytes


def check_dataset(
    dataset: Dataset, modalities: Sequence[str], *, decode: bool, worker_count: int | None
) -> DatasetCheckResult:
    """Check every clip. Corrupt frame data is detected only if `decode` is true."""
    total = DatasetCheckResult()
    groups: dict[ClipSources, list[Clip]] = {}
    for clip in dataset.clips:
        if clip.exclusion_reason:
            total.errors[clip.id] = clip.exclusion_reason
        else:
            groups.setdefault(clip.sources, []).append(clip)
    if decode and any(sources.estimate_poses for sources in groups):
        _ = get_estimator(dataset.settings.estimator).identity  # downloads before the workers start
    checker = _ClipChecker(dataset.settings, tuple(modalities), decode)
    with (
        WorkerPool(checker, worker_count or count_usable_cores()) as pool,
        tqdm(total=len(groups), unit="video", disable=not sys.stderr.isatty()) as progress,
    ):
        for completed in pool.map_unordered(groups.values()):
            for clips, result in completed:
                if isinstance(result, JoloError):
                    result = DatasetCheckResult({clip.id: str(result) for clip in clips})
                total.add(result)
            progress.update(len(completed))
    return total


def count_clips(dataset: Dataset) -> tuple[Counter[str], Counter[str]]:
    """Count clips by class, and by subset of each split (as in `xsub=train`)."""
    class_counts = Counter(dict.fromkeys(dataset.classes, 0))
    class_counts.update(clip.label for clip in dataset.clips)
    return class_counts, Counter(subset for clip in dataset.clips for subset in clip.splits.split())
