"""Person crops for the video stream."""

import io
import math

import numpy as np
from PIL import Image

from pipeline.config import FeatureConfig
from pipeline.features.frame_sampling import sample_segment_midpoints
from pipeline.features.patch_geometry import ClipKeypoints
from pipeline.flow.batch import FlowSolver
from pipeline.flow.cuda import resample_on_device
from pipeline.video.frame import Frame

CROP_FRAME_COUNT = 16
_BOX_SCALE = 1.25  # the joints' bounding box excludes the top of the head, fingers and objects


class PersonCropExtractor:
    """Computes 16 uniformly sampled crops, stacked vertically and encoded as one JPEG.

    One fixed square contains all persons throughout the clip, so the crop does not jitter.
    """

    def __init__(
        self,
        keypoints: ClipKeypoints,
        settings: FeatureConfig,
        solver: FlowSolver,
        frame_indices: np.ndarray | None = None,
        output_size: int | None = None,
    ) -> None:
        points = keypoints.anchors.reshape(-1, 2)
        low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
        self._size = max(math.ceil(_BOX_SCALE * (high - low).max()), 8)
        self._corner = np.round((low + high - self._size) / 2).astype(np.int64)[None]
        if frame_indices is None:
            frame_indices = sample_segment_midpoints(len(keypoints.timestamps), CROP_FRAME_COUNT)
        self._frame_indices = frame_indices
        self._output_size = output_size or settings.crop_size
        self.images: list[Image.Image] = []

    def add_frame(self, index: int, frame: Frame) -> None:
        if count := np.count_nonzero(self._frame_indices == index):
            size = self._output_size
            planes = frame.crop_rgb(self._corner, self._size)
            if frame.device:
                center = np.full((1, 2), (self._size - 1) / 2)
                pixels = resample_on_device(frame.device, planes, center, self._size / size, size)
                crop = Image.fromarray(pixels[0])
            else:
                crop = Image.merge("RGB", [Image.fromarray(plane) for plane in planes[:, 0]])
                crop = crop.resize((size, size), Image.Resampling.BILINEAR)
            self.images += [crop] * count

    def compute_features(self) -> np.ndarray:
        return encode_strip(self.images)


def encode_strip(images: list[Image.Image]) -> np.ndarray:
    """Return the bytes of one JPEG with `images` from top to bottom."""
    file = io.BytesIO()
    Image.fromarray(np.vstack(list(map(np.asarray, images)))).save(file, "JPEG", quality=88)
    return np.frombuffer(file.getvalue(), np.uint8)
