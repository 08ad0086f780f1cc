"""Network inputs from stored patches and person crops."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from models.recipes import PatchInputConfig, VideoInputConfig
from models.transforms.packing import PackedClips
from models.transforms.sampling import (
    OptionalGenerator,
    draw_uniform,
    sample_flips,
    sample_looped_indices,
    sample_uniform_positions,
)
from pipeline.config import MODALITIES
from pipeline.flow.config import POOLED_PATCH_SIZE
from pipeline.poses.layouts import Layout


class PatchSampler(nn.Module):
    """Maps clips to (clips, persons, views * frames, joints, channels) in the stored dtype."""

    flip_columns: Tensor

    def __init__(self, modality: str, layout: Layout, config: PatchInputConfig) -> None:
        super().__init__()
        self._modality, self._config = modality, config
        if config.mirror:  # (unflipped and flipped, joints * channels)
            shape = (len(layout.joints), POOLED_PATCH_SIZE, POOLED_PATCH_SIZE, -1)
            value_count = POOLED_PATCH_SIZE**2 * MODALITIES[modality].patch_channel_count
            columns = torch.arange(len(layout.joints) * value_count).view(shape)
            flipped = columns[layout.flip_indices].flip(2)
            self.register_buffer("flip_columns", torch.stack([columns, flipped]).flatten(1))

    def forward(self, clips: PackedClips, generator: OptionalGenerator = None) -> Tensor:
        config = self._config
        assert config.frames is not None
        if config.sampling == "loop":
            indices = sample_looped_indices(clips.lengths, config.frames)
        else:
            arguments = (config.frames, config.crop, generator, config.views)
            indices = sample_uniform_positions(clips.lengths, *arguments).round().long()
        patches = clips.gather_frames(indices).flatten(4)
        if config.mirror:
            patches = self._flip_patches(patches, sample_flips(indices, generator))
        return patches.unflatten(0, indices.shape[:2]).transpose(1, 2).flatten(2, 3)

    def _flip_patches(self, patches: Tensor, flips: Tensor) -> Tensor:
        rows, columns = patches.flatten(3), self.flip_columns[flips][:, None, None]
        if rows.dtype == torch.float16:  # a CPU would gather through float32
            rows = rows.view(torch.int16).gather(3, columns.expand_as(rows)).view(rows.dtype)
        else:
            rows = rows.gather(3, columns.expand_as(rows))
        if self._modality == "jfp":  # even columns are horizontal flow
            rows *= (1 - 2 * flips[:, None, None, None] * (1 - columns % 2)).to(rows.dtype)
        return rows.view(patches.shape)


def sample_video_frames(
    clips: Sequence[np.ndarray], config: VideoInputConfig, generator: OptionalGenerator
) -> Tensor:
    """Return (clips, frames, stored size, stored size, rgb) uint8."""
    lengths = torch.tensor(list(map(len, clips)))
    indices = sample_uniform_positions(lengths, config.frames, 0, generator).round().long()
    rows = indices[:, 0].numpy()
    return torch.from_numpy(np.stack([clip[row] for clip, row in zip(clips, rows, strict=True)]))


def crop_video_frames(
    frames: Tensor, config: VideoInputConfig, generator: OptionalGenerator
) -> Tensor:
    """Crop and resize sampled frames on their device: randomly in training, else at the center.

    `interpolate` takes one box per call, and `grid_sample` has no antialiasing. So each clip's
    triangle filter, which is that of Pillow's bilinear resize, is a matrix per axis.
    """
    clip_count, stored_size, device = len(frames), frames.shape[2], frames.device
    size, shape = config.size or stored_size, (3, clip_count, 1, 1)
    values = (
        torch.full(shape, 0.5, device=device)
        if generator is None
        else draw_uniform(generator, *shape)
    )
    margins = stored_size * config.shift * values[0]
    scales = (stored_size - margins) / size
    centers = margins * values[1:] + scales * (torch.arange(size, device=device)[:, None] + 0.5)
    distances = (torch.arange(stored_size, device=device) + 0.5 - centers).abs()
    weights = functional.normalize((1 - distances / scales.clamp(min=1)).relu(), p=1, dim=-1)
    with torch.autocast(device.type, enabled=False):
        # Pillow also rounds after each axis, and halves upward.
        values = torch.einsum("cxw,cfhwk->cfhxk", weights[0], frames.float()).add_(0.5).floor_()
        values = torch.einsum("cyh,cfhxk->cfyxk", weights[1], values).add_(0.5)
    return values.to(torch.uint8, memory_format=torch.contiguous_format)
