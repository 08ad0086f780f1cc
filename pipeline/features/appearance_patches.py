"""Joint-centered appearance patches (JAP) and depth patches (JDP)."""

import numpy as np

from pipeline.config import FeatureConfig
from pipeline.features.patch_geometry import ClipKeypoints, CropRegions
from pipeline.flow.batch import FlowSolver, pool_patches
from pipeline.flow.config import PATCH_SIZE, POOLED_PATCH_SIZE
from pipeline.flow.cuda import resample_on_device
from pipeline.flow.resample import resample_crops
from pipeline.video.depth import DepthFrame
from pipeline.video.frame import Frame

_POOLED_SHAPE = (POOLED_PATCH_SIZE, POOLED_PATCH_SIZE)
_POOL_SIZE = PATCH_SIZE // POOLED_PATCH_SIZE
_DEPTH_RANGE_MM = 1000  # depth is clipped to +/- this from the body; missing depth gets +this


def _resample_and_pool(planes: np.ndarray, centers: np.ndarray, scale: float) -> np.ndarray:
    """Resample and pool (channels, crops, size, size) to (crops, 8, 8, channels), as for flow."""
    channel_count, crop_count, size, _ = planes.shape
    stacked = planes.reshape(channel_count * crop_count, size, size)
    patches = resample_crops(stacked, np.tile(centers, (channel_count, 1)), scale, PATCH_SIZE)
    pooled = pool_patches(patches.reshape(-1, PATCH_SIZE, PATCH_SIZE, 1))
    return pooled.reshape(channel_count, crop_count, *_POOLED_SHAPE).transpose(1, 2, 3, 0)


class AppearancePatchExtractor:
    """Computes (sampled frames, persons, joints, 8, 8, rgb) uint8."""

    def __init__(
        self, keypoints: ClipKeypoints, settings: FeatureConfig, solver: FlowSolver
    ) -> None:
        self._regions = CropRegions(keypoints)
        self._patches = np.zeros((*self._regions.visible.shape, *_POOLED_SHAPE, 3), np.uint8)

    def add_frame(self, index: int, frame: Frame) -> None:
        regions = self._regions
        if (step := regions.step_by_frame.get(index)) is None:
            return
        planes = frame.crop_rgb(regions.get_corners(step), regions.size)
        inputs = (planes, regions.get_centers(step), regions.scale)
        if frame.device:
            pooled = resample_on_device(frame.device, *inputs, POOLED_PATCH_SIZE, _POOL_SIZE)
        else:
            pooled = _resample_and_pool(*inputs) + np.float32(0.5)
        self._patches[step][regions.visible[step]] = pooled

    def compute_features(self) -> np.ndarray:
        return self._patches


class DepthPatchExtractor:
    """Computes (sampled frames, persons, joints, 8, 8, 1) float16 body-relative depth in meters."""

    def __init__(
        self, keypoints: ClipKeypoints, settings: FeatureConfig, solver: FlowSolver
    ) -> None:
        self._regions = CropRegions(keypoints)
        self._patches = np.zeros((*self._regions.visible.shape, *_POOLED_SHAPE, 1), np.float16)

    def add_frame(self, index: int, frame: Frame) -> None:
        regions = self._regions
        if (step := regions.step_by_frame.get(index)) is None:
            return
        assert isinstance(frame, DepthFrame)
        depth = frame.crop_depth(regions.get_corners(step), regions.size).astype(np.float32)
        persons = regions.visible[step].nonzero()[0]
        joint_depths = depth[:, regions.size // 2, regions.size // 2]
        relative = np.full_like(depth, _DEPTH_RANGE_MM)
        for person in np.unique(persons[joint_depths > 0]):
            mask = persons == person
            body_depth = np.median(joint_depths[mask & (joint_depths > 0)])
            relative[mask] = np.where(depth[mask] > 0, depth[mask] - body_depth, _DEPTH_RANGE_MM)
        meters = relative.clip(-_DEPTH_RANGE_MM, _DEPTH_RANGE_MM) / np.float32(1000)
        pooled = _resample_and_pool(meters[None], regions.get_centers(step), regions.scale)
        self._patches[step][regions.visible[step]] = pooled

    def compute_features(self) -> np.ndarray:
        return self._patches
