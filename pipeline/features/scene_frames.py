"""Whole frames and person crops for the appearance stream."""

import numpy as np
from PIL import Image

from pipeline.config import SCENE_FRAME_COUNT, SCENE_FRAME_SIZE, FeatureConfig
from pipeline.features.frame_sampling import sample_segment_midpoints
from pipeline.features.patch_geometry import ClipKeypoints
from pipeline.features.person_crops import PersonCropExtractor, encode_strip
from pipeline.flow.batch import FlowSolver
from pipeline.video.frame import Frame


class SceneFrameExtractor:
    """Computes 8 whole frames resized to squares, then their 8 person crops, as one JPEG.

    If the clip has no person, the crops are the whole frames.
    """

    def __init__(
        self, keypoints: ClipKeypoints, settings: FeatureConfig, solver: FlowSolver
    ) -> None:
        self._frame_indices = sample_segment_midpoints(len(keypoints.timestamps), SCENE_FRAME_COUNT)
        if keypoints.selection:
            self._frame_indices = keypoints.selection.scene_frame_indices
        self._crops = None
        if keypoints.anchors.size:
            self._crops = PersonCropExtractor(
                keypoints, settings, solver, self._frame_indices, SCENE_FRAME_SIZE
            )
        self._images: list[Image.Image] = []

    def add_frame(self, index: int, frame: Frame) -> None:
        if count := np.count_nonzero(self._frame_indices == index):
            image = Image.fromarray(np.ascontiguousarray(frame.to_rgb_array()))
            self._images += [
                image.resize((SCENE_FRAME_SIZE, SCENE_FRAME_SIZE), reducing_gap=2)
            ] * count
        if self._crops:
            self._crops.add_frame(index, frame)

    def compute_features(self) -> np.ndarray:
        return encode_strip(self._images + (self._crops.images if self._crops else self._images))
