"""Network inputs of the joint, bone and motion streams."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.recipes import SkeletonInputConfig
from models.transforms.augmentation import SkeletonAugmentation
from models.transforms.normalization import NORMALIZERS
from models.transforms.packing import PackedClips, PaddedClips, create_padded_clips
from models.transforms.sampling import (
    OptionalGenerator,
    compute_motion_progress,
    convert_progress_to_frames,
    draw_uniform,
    sample_flips,
    sample_looped_indices,
    sample_pyskl_indices,
    sample_uniform_positions,
)
from pipeline.config import FeatureConfig
from pipeline.poses.layouts import replace_parents

# {joint: parent} where the published bone streams differ from the layout's graph.
_PUBLISHED_PARENTS = {"coco17": {11: 0, 12: 0}, "openpose18": {0: 0, 1: 0}}
# Pose scores may be constant in training and differ at inference. At this scale, the input norm's
# epsilon prevents a 300-fold amplification of that difference. Training jitters the gain, because
# it varies between pose estimators.
_SCORE_GAIN = 0.005
_PYSKL_FRAME_SIZE = (1920, 1080)  # what pyskl assumes for a clip of unknown size


def normalize_skeletons(
    keypoints: Tensor,
    lengths: Tensor,
    sizes: Tensor,
    settings: FeatureConfig,
    config: SkeletonInputConfig,
) -> PaddedClips:
    """Convert (clips, frames, persons, joints, 3) keypoints, NaN where missing or padding.

    The frames of the result are (persons, 4, joints): the three channels and 1, or zeros for a
    missing joint. Every skeleton stream samples from them.
    """
    axis_count = settings.dimensions
    if config.sampling == "pyskl":
        if axis_count == 3:
            keypoints, lengths = _select_main_person_frames(keypoints, lengths)
        is_known = sizes.amin(dim=1, keepdim=True) > 0
        sizes = torch.where(is_known, sizes, sizes.new_tensor(_PYSKL_FRAME_SIZE))
    points = NORMALIZERS[config.normalisation](keypoints[..., :axis_count], settings.layout, sizes)
    scores = keypoints[..., axis_count:] * (_SCORE_GAIN if config.normalisation == "body" else 1)
    keypoints = torch.cat([points, scores], dim=-1) if axis_count == 2 else points
    if config.sampling in ("uniform", "loop"):
        is_visible = ~keypoints[..., 0].isnan().flatten(2).all(dim=2)
        keypoints, lengths = _select_frames(keypoints, lengths, is_visible)
    visibility = (~keypoints[..., :1].isnan()).float()
    frames = torch.cat([keypoints.nan_to_num().mT, visibility.mT], dim=-2)
    if config.sampling != "uniform" or not config.pace:
        return create_padded_clips(frames, lengths)
    progress = compute_motion_progress(keypoints[..., :axis_count], lengths, config.pace)
    return PaddedClips(frames, lengths, progress)


def _select_frames(keypoints: Tensor, lengths: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Keep the frames in the (clips, frames) `mask`. A clip with none keeps all of its frames."""
    clip_count, frame_count = mask.shape
    steps, counts = torch.arange(frame_count, device=mask.device), mask.sum(dim=1)
    order = torch.where(mask, steps, steps + frame_count).argsort(dim=1)
    lengths = torch.where(counts > 0, counts, lengths)
    selected = keypoints[torch.arange(clip_count, device=mask.device)[:, None], order]
    is_padding = (steps >= lengths[:, None])[..., None, None, None]
    return selected.masked_fill(is_padding, math.nan), lengths


def _select_main_person_frames(keypoints: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Put the most often visible person first, and drop the frames that lack that person."""
    counts = (~keypoints[..., 0].isnan().all(dim=3)).sum(dim=1)  # (clips, persons)
    person_count = counts.shape[1]
    order = (torch.arange(person_count, device=counts.device) - counts * person_count).argsort()
    keypoints = keypoints.gather(2, order[:, None, :, None, None].expand_as(keypoints))
    return _select_frames(keypoints, lengths, ~keypoints[:, :, 0, :, 0].isnan().all(dim=2))


class SkeletonSampler(nn.Module):
    """Maps normalized clips to (clips, persons, views * frames, joints, 3), zero where missing.

    In between, values are (clips * views, channels, joints, persons, frames).
    """

    parents: Tensor
    flip_rows: Tensor

    def __init__(
        self, settings: FeatureConfig, config: SkeletonInputConfig, *, bones: bool, motion: bool
    ) -> None:
        super().__init__()
        layout = settings.layout
        self._config, self._axis_count = config, settings.dimensions
        self._bones, self._motion = bones, motion
        self.augmentation = SkeletonAugmentation(config, layout, settings.dimensions)
        if config.normalisation != "body" or config.sampling == "pyskl":
            layout = replace_parents(layout, _PUBLISHED_PARENTS.get(layout.name, {}))
        self.register_buffer("parents", torch.tensor(layout.parents))
        if config.mirror:  # (unflipped and flipped, channels * joints)
            rows = torch.arange(4 * len(layout.joints)).view(4, -1)
            flip_rows = torch.stack([rows, rows[:, layout.flip_indices]]).flatten(1)
            self.register_buffer("flip_rows", flip_rows)

    def forward(self, clips: PackedClips, generator: OptionalGenerator = None) -> Tensor:
        config, axis_count = self._config, self._axis_count
        indices, frames, times = self._sample_frames(clips, generator)
        values = _swap_axis_pairs(frames)
        if config.mirror:
            values = self._flip_values(values, sample_flips(indices, generator))
        values, visibility = values[:, :3], values[:, 3:]
        if config.sampling == "uniform":  # between a visible and a missing joint, take the former
            values, visibility = values / visibility.clamp(min=1e-30), visibility.sign()
        points, scores = values[:, :axis_count], values[:, axis_count:]
        if generator is not None:
            points = self.augmentation(points, visibility, times, generator)
            if config.normalisation == "body":
                scores = scores * (0.5 + draw_uniform(generator, len(scores), 1, 1, 1, 1))
        if config.normalisation == "unit" and axis_count == 2:
            points = points + 0.5
        values = torch.cat([points, scores], dim=1) if axis_count == 2 else points
        is_last = (indices == clips.lengths[:, None, None] - 1).flatten(0, 1)
        values = self._compute_stream(values, visibility, is_last)
        values = _swap_axis_pairs(values.transpose(1, 2))
        return values.unflatten(0, indices.shape[:2]).transpose(1, 2).flatten(2, 3)

    def _sample_frames(
        self, clips: PackedClips, generator: OptionalGenerator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the frame indices, the frames, and their times as fractions of the sample."""
        config, lengths = self._config, clips.lengths
        assert config.frames is not None
        arguments = (lengths, config.frames, config.crop, generator, config.views)
        if config.sampling == "pyskl":
            indices = sample_pyskl_indices(*arguments)
            last = lengths[:, None, None] - 1
            if self._motion:  # it is computed at the clip's own frame rate
                indices = torch.cat([indices, (indices + 1).minimum(last)], dim=2)
            return indices, clips.gather_frames(indices), (indices / last.clamp(min=1))[:, 0]
        if config.sampling == "uniform":
            positions = convert_progress_to_frames(clips, sample_uniform_positions(*arguments))
            indices, frames = positions.long(), clips.interpolate_frames(positions)
        else:
            indices = sample_looped_indices(lengths, config.frames)
            steps = torch.arange(config.frames, device=lengths.device).expand_as(indices)
            if generator is not None and config.window and config.window < config.frames:
                start_count = config.frames - config.window + 1
                starts = (start_count * draw_uniform(generator, len(lengths), 1, 1)).long()
                steps = starts + steps[..., : config.window]
                indices = indices.gather(2, steps)
            frames = clips.gather_frames(indices)
            if config.sampling == "pad":
                frames = frames * (steps < lengths[:, None, None])[..., None, None]
        return indices, frames, torch.linspace(0, 1, indices.shape[2], device=lengths.device)

    def _flip_values(self, values: Tensor, flips: Tensor) -> Tensor:
        first_rows = torch.arange(flips.shape[0], device=flips.device) * self.flip_rows.shape[1]
        rows = (first_rows[:, None] + self.flip_rows[flips]).flatten()
        values = values.flatten(0, 2).index_select(0, rows).view(values.shape)
        values[:, 0] *= (1 - 2 * flips.float())[:, None, None, None]
        return values

    def _compute_stream(self, values: Tensor, visibility: Tensor, is_last: Tensor) -> Tensor:
        """In pyskl, a missing joint is at the origin. Otherwise its differences are missing."""
        is_pyskl = self._config.sampling == "pyskl"
        if is_pyskl:
            values, visibility = values * visibility, torch.ones_like(visibility)
        if self._bones:
            values = self._subtract_keypoints(values, values.index_select(2, self.parents))
            visibility = visibility * visibility.index_select(2, self.parents)
        if self._motion and is_pyskl:
            current, following = values.chunk(2, dim=4)
            visibility = ~is_last.chunk(2, dim=1)[0][:, None, None, None]
            values = self._subtract_keypoints(following, current)
        elif self._motion:
            values = self._subtract_keypoints(_advance_frames(values), values)
            visibility = visibility * _advance_frames(visibility)
        return values * visibility

    def _subtract_keypoints(self, first: Tensor, second: Tensor) -> Tensor:
        """Subtract coordinates and average scores."""
        if self._axis_count == 3:
            return first - second
        return torch.cat([(first - second)[:, :2], (first + second)[:, 2:] / 2], dim=1)


def _swap_axis_pairs(values: Tensor) -> Tensor:
    """Return `values.permute(0, 3, 4, 1, 2)`, contiguous."""
    permuted = values.permute(0, 3, 4, 1, 2)
    if torch.compiler.is_exporting() or not values.is_cpu:
        return permuted.contiguous()
    # A channels-last shuffle transposes with SIMD, four times as fast as a strided copy.
    pixels = values.reshape(1, len(values), 1, -1).permute(0, 3, 1, 2)
    shuffled = functional.channel_shuffle(pixels, values.shape[1] * values.shape[2])
    return shuffled.permute(0, 2, 3, 1).reshape(permuted.shape)


def _advance_frames(values: Tensor) -> Tensor:
    return torch.cat([values[..., 1:], values[..., -1:]], dim=-1)
