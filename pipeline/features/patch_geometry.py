"""The keypoints that feature extractors receive, and the crop region around each joint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.errors import JoloError
from pipeline.features.frame_sampling import sample_frame_indices
from pipeline.flow.config import PATCH_SIZE
from pipeline.utils import limits


@dataclass(frozen=True)
class FrameSelection:
    """The part of a window that no earlier window computes. Indices count from its first frame."""

    flow_frame_indices: np.ndarray  # successive ones are the flow pairs
    first_pairs: Sequence[int]  # by person; the flow of earlier pairs is left zero
    scene_frame_indices: np.ndarray


@dataclass(frozen=True)
class ClipKeypoints:
    timestamps: np.ndarray  # (frames,) seconds
    anchors: np.ndarray  # (frames, persons, joints, xy) pixels, NaN where missing or out of frame
    bones: Sequence[tuple[int, int]]
    patch_size: float | None  # None: the mean bone length times `patch_scale`
    patch_scale: float = 1
    smoothing_seconds: float = 0
    selection: FrameSelection | None = None  # None: the whole clip

    @property
    def resolved_patch_size(self) -> float:
        """The width and height of a patch, in frame pixels."""
        if self.patch_size is not None:
            return self.patch_size
        joints, parents = np.array(self.bones).T
        lengths = np.linalg.norm(self.anchors[:, :, joints] - self.anchors[:, :, parents], axis=-1)
        if np.isnan(lengths).all():
            raise JoloError("no bone is visible to derive the patch size from; pass --patch-size")
        return float(np.clip(self.patch_scale * np.nanmean(lengths), *limits.PATCH_SIZE_RANGE))

    @cached_property
    def patch_centers(self) -> np.ndarray:
        """`anchors`, smoothed so that an estimator's jitter does not become flow."""
        frame_count, duration = len(self.timestamps), self.timestamps[-1] - self.timestamps[0]
        if not self.smoothing_seconds or not duration:
            return self.anchors
        sigma = self.smoothing_seconds * (frame_count - 1) / duration
        radius = min(math.ceil(3 * sigma), frame_count)
        is_visible = ~np.isnan(self.anchors)
        terms = np.stack([np.nan_to_num(self.anchors), is_visible], axis=1)
        terms = terms[np.arange(-radius, frame_count + radius).clip(0, frame_count - 1)]
        weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2).astype(np.float32)
        sums = np.lib.stride_tricks.sliding_window_view(terms, len(weights), axis=0) @ weights
        return sums[:, 0] / np.where(is_visible, sums[:, 1], np.nan)


class CropRegions:
    """The pixel-aligned square around each joint that covers its patch's resampling support.

    A step is an index into `frame_indices`, the sampled frames.
    """

    def __init__(
        self, clip_keypoints: ClipKeypoints, selection: FrameSelection | None = None
    ) -> None:
        self.frame_indices = (
            selection.flow_frame_indices
            if selection
            else sample_frame_indices(clip_keypoints.timestamps)
        )
        self.step_by_frame = {frame: step for step, frame in enumerate(self.frame_indices.tolist())}
        self.scale = clip_keypoints.resolved_patch_size / PATCH_SIZE
        radius = (PATCH_SIZE - 1) / 2 * self.scale + max(self.scale, 1)
        self.size = math.ceil(2 * radius)
        anchors = clip_keypoints.patch_centers[self.frame_indices]
        self.visible = ~np.isnan(anchors[..., 0])  # (steps, persons, joints)
        for person, first_pair in enumerate(selection.first_pairs if selection else ()):
            self.visible[:first_pair, person] = False
        anchors = np.nan_to_num(anchors)
        corners = np.floor(anchors - radius).astype(np.int64) + 1
        self._centers = (anchors - corners).astype(np.float32)
        self._corners = corners[self.visible]
        self._offsets = [0, *self.visible.sum(axis=(1, 2)).cumsum().tolist()]  # into `_corners`

    def get_corners(self, step: int) -> np.ndarray:
        """Return the (visible joints, xy) top-left corners in the frame."""
        return self._corners[self._offsets[step] : self._offsets[step + 1]]

    def get_centers(self, steps: int | slice) -> np.ndarray:
        """Return the (visible joints, xy) position of each joint in its crop."""
        return self._centers[steps][self.visible[steps]]
