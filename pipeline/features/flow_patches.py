"""Joint-aligned flow patches (JFP)."""

import numpy as np

from pipeline.config import FeatureConfig
from pipeline.errors import JoloError
from pipeline.features.frame_sampling import PAIR_SECONDS
from pipeline.features.patch_geometry import ClipKeypoints, CropRegions
from pipeline.flow.batch import CropPairBatch, FlowSolver
from pipeline.flow.config import POOLED_PATCH_SIZE
from pipeline.video.frame import Frame

_MAX_BATCH_CROPS = 4096
_MAX_BATCH_BYTES = 16 << 20


class FlowPatchExtractor:
    """Computes (pairs, persons, joints, 8, 8, xy) float16, in patch pixels per 1/15 s."""

    def __init__(
        self, keypoints: ClipKeypoints, settings: FeatureConfig, solver: FlowSolver
    ) -> None:
        self._solver, self._regions = solver, CropRegions(keypoints, keypoints.selection)
        self._keep_mean = settings.keep_mean_flow
        step_count, person_count, joint_count = self._regions.visible.shape
        if step_count < 2:
            frame_count = len(keypoints.timestamps)
            raise JoloError(f"{frame_count} frames are too few for a frame pair 1/15 s apart")
        intervals = np.diff(keypoints.timestamps[self._regions.frame_indices])
        self._gains = (PAIR_SECONDS / intervals).astype(np.float32)
        patch_shape = (POOLED_PATCH_SIZE, POOLED_PATCH_SIZE, 2)
        self._flow = np.zeros((step_count - 1, person_count, joint_count, *patch_shape), np.float16)
        crop_count = min(_MAX_BATCH_CROPS, _MAX_BATCH_BYTES // self._regions.size**2)
        self._steps_per_batch = max(crop_count // (person_count * joint_count), 2)
        self._pending_crops: list[np.ndarray] = []  # one array per step, from `_first_step` on
        self._first_step = 0

    def add_frame(self, index: int, frame: Frame) -> None:
        regions = self._regions
        if (step := regions.step_by_frame.get(index)) is not None:
            self._pending_crops.append(frame.crop_gray(regions.get_corners(step), regions.size))
            if len(self._pending_crops) == self._steps_per_batch or step == len(self._flow):
                self._solve_pending()

    def _solve_pending(self) -> None:
        last_step = self._first_step + len(self._pending_crops) - 1
        steps, pairs = slice(self._first_step, last_step + 1), slice(self._first_step, last_step)
        visible = self._regions.visible[steps]
        crop_indices = visible.cumsum(dtype=np.int32).reshape(visible.shape) - 1
        pair_mask = visible[:-1] & visible[1:]
        batch = CropPairBatch(
            np.concatenate(self._pending_crops),
            self._regions.get_centers(steps),
            np.stack([crop_indices[:-1][pair_mask], crop_indices[1:][pair_mask]], axis=1),
            self._regions.scale,
        )
        gains = self._gains[pairs][pair_mask.nonzero()[0], None, None, None]
        flow = self._solver.solve_pooled(batch) * gains
        if not self._keep_mean:
            flow -= np.einsum("pyxc->pc", flow)[:, None, None] / np.float32(POOLED_PATCH_SIZE**2)
        self._flow[pairs][pair_mask] = flow
        self._first_step, self._pending_crops = last_step, self._pending_crops[-1:]

    def compute_features(self) -> np.ndarray:
        return self._flow
