"""Patch preprocessing and augmentation that run on the device."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.persons import find_present_persons
from models.recipes import PatchInputConfig
from pipeline.config import MODALITIES
from pipeline.flow.config import POOLED_PATCH_SIZE


class PatchTransform(nn.Module):
    """Takes and returns (clips, persons, frames, joints, channels). It has no parameters."""

    averaging: Tensor
    centering: Tensor

    def __init__(
        self, modality: str, config: PatchInputConfig, has_mean_flow: bool = False
    ) -> None:
        super().__init__()
        self._modality, self._config = modality, config
        self._channel_count = MODALITIES[modality].patch_channel_count
        self._fold_flow = modality == "jfp" and config.fold_flow
        self.in_channels = POOLED_PATCH_SIZE**2 * self._channel_count
        self._has_mean_flow = modality == "jfp" and has_mean_flow
        self._appends_mean = self._has_mean_flow and config.mean_channels
        self.out_channels = (self.in_channels + 2 * self._appends_mean) // (1 + self._fold_flow)
        if self._has_mean_flow:  # as matrices, because broadcasting over (u, v) is not vectorized
            selection = torch.eye(2).repeat(POOLED_PATCH_SIZE**2, 1)  # (channels, uv)
            centering = torch.cat([-selection, torch.eye(2)[: 2 * self._appends_mean]]).T
            self.register_buffer("averaging", selection / POOLED_PATCH_SIZE**2, persistent=False)
            self.register_buffer("centering", centering, persistent=False)

    def forward(self, x: Tensor, is_static: bool = False) -> Tensor:
        """Absent persons stay zero. They are skipped, unless shapes must not depend on the data."""
        with torch.autocast(x.device.type, enabled=False):
            is_jittered = self.training and self._config.jitter
            matrices = self._draw_jitter(len(x), x.device) if is_jittered else None
            if x.shape[1] == 1 or is_static or torch.compiler.is_exporting():
                return self._transform_patches(x, matrices)
            clips, persons = find_present_persons(x).nonzero().unbind(1)
            matrices = None if matrices is None else matrices[clips]
            present = self._transform_patches(x[clips, persons][:, None], matrices)[:, 0]
            output = present.new_zeros(*x.shape[:2], *present.shape[1:])
            return output.index_put_((clips, persons), present)

    def _transform_patches(self, x: Tensor, jitter_matrices: Tensor | None) -> Tensor:
        if jitter_matrices is not None:
            x = (x.flatten(1, 3) @ jitter_matrices).view_as(x)
        if self._modality == "jap":
            return x / 255
        if self._has_mean_flow:
            rows = functional.pad(x, (0, 2 * self._appends_mean))
            x = (x @ self.averaging @ self.centering).add_(rows)
        if self._modality == "jfp" and self._config.squash:  # torch.asinh is not vectorized
            x = (x * x).add_(1).sqrt_().add_(x.abs()).log_().mul_(x.sign())
        if self._fold_flow:  # u and v of each frame pair become two consecutive frames
            x = x.unflatten(4, (-1, 2)).movedim(5, 3).flatten(2, 3)
        return x

    def _draw_jitter(self, clip_count: int, device: torch.device) -> Tensor:
        """Return (clips, channels, channels): a random rotation, zoom and translation of a patch.

        Flow vectors rotate too.
        """
        size, channel_count = POOLED_PATCH_SIZE, self._channel_count
        noise = self._config.jitter * (2 * torch.rand(4, clip_count, device=device) - 1)
        cos, sin, zoom = noise[0].cos(), noise[0].sin(), 1 + noise[1]
        rotation = torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)
        affine = torch.cat([rotation * zoom[:, None, None], noise[2:].T[..., None]], dim=2)
        grid = functional.affine_grid(affine, [clip_count, 1, size, size], align_corners=False)
        # (clips, xy, 1, channels): the position that each output channel reads, in cells.
        positions = ((grid.flatten(1, 2).mT[:, :, None] + 1) * size - 1) / 2
        positions = positions.clamp(0, size - 1).repeat_interleave(channel_count, dim=3)
        cells = torch.arange(size, device=device)[:, None]
        columns, rows = (1 - (positions - cells).abs()).clamp(min=0).unbind(1)  # bilinear weights
        identity = torch.eye(channel_count, device=device)[None]
        mixing = (rotation if self._modality == "jfp" else identity).repeat(1, 1, size * size)
        columns = columns[:, :, None] * mixing[:, None]
        return (rows[:, :, None, None] * columns[:, None]).flatten(1, 3)
