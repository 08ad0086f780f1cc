"""Label-preserving augmentation of a batch of skeleton clips.

There is no time reversal, which would change "sit down" into "stand up".
"""

import math

import torch
from torch import Tensor, nn

from models.recipes import SkeletonInputConfig
from models.transforms.sampling import draw_uniform
from pipeline.poses.layouts import Layout


def _draw_symmetric(generator: torch.Generator, *shape: int) -> Tensor:
    return 2 * draw_uniform(generator, *shape) - 1


def _build_ancestor_matrix(parents: tuple[int, ...]) -> list[list[float]]:
    """Return (joints, joints): 1 at [i, j] if j is i or an ancestor of i, excluding the root."""
    ancestors = [[0.0] * len(parents) for _ in parents]
    for joint, row in enumerate(ancestors):
        while parents[joint] != joint:
            row[joint], joint = 1, parents[joint]
    return ancestors


class SkeletonAugmentation(nn.Module):
    """Draws the parameters of each clip separately.

    Points are (clips, axes, joints, persons, frames): with frames last, every operation on a CPU
    is vectorized.
    """

    parents: Tensor
    ancestors: Tensor
    max_angles: Tensor

    def __init__(self, config: SkeletonInputConfig, layout: Layout, axis_count: int) -> None:
        super().__init__()
        self._config = config
        max_angles = [config.rotation] * 3
        if axis_count == 2:  # roll only, and halved because cameras are usually level
            max_angles = [0, 0, config.rotation / 2]
        else:
            vertical_axis = 2 if config.normalisation in ("agcn", "pyskl") else 1
            max_angles[vertical_axis] = max(config.rotation, config.turn)
        self.register_buffer("parents", torch.tensor(layout.parents))
        self.register_buffer("ancestors", torch.tensor(_build_ancestor_matrix(layout.parents)))
        self.register_buffer("max_angles", torch.tensor(max_angles).float())

    def forward(
        self, points: Tensor, visibility: Tensor, times: Tensor, generator: torch.Generator
    ) -> Tensor:
        """`visibility` is 0 or 1 with one axis, and `times` is (clips, frames) within [0, 1].

        `points` is overwritten. Missing points are zero in it, and undefined in the result.
        """
        config, clip_count = self._config, len(points)
        if config.vigour:
            gains = config.vigour * _draw_symmetric(generator, clip_count, 1, 1, 1, 1)
            means = points.sum(4, keepdim=True) / visibility.sum(4, keepdim=True).clamp(min=1)
            points.mul_(1 + gains).sub_(gains * means)
        if config.posture:
            points = self._offset_bones(points, visibility, generator)
        if config.rotation or config.turn or config.scale:
            matrices = self._draw_matrices(clip_count, points.shape[1], generator)
            points = (matrices @ points.flatten(2)).view(points.shape)
        return _apply_drift(points, times, generator) if config.drift else points

    def _offset_bones(
        self, points: Tensor, visibility: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Add to each bone its length times a random vector, the same in all frames and persons."""
        bones = points.index_select(2, self.parents).sub_(points)
        # MKL computes the square root of zero on a slow path.
        lengths = bones.mul_(bones).sum(dim=1, keepdim=True).add_(1e-20).sqrt_()
        lengths *= visibility.index_select(2, self.parents).mul_(visibility)
        shape = (*points.shape[:2], 1, points.shape[2])
        noise = torch.randn(shape, generator=generator, device=points.device)
        # (clips, axes * joints, bones): each joint moves by the offsets of its ancestors' bones.
        matrices = (self._config.posture * noise * self.ancestors).flatten(1, 2)
        rows = points.flatten(3).flatten(1, 2)
        return rows.baddbmm_(matrices, lengths[:, 0].flatten(2)).view(points.shape)

    def _draw_matrices(
        self, clip_count: int, axis_count: int, generator: torch.Generator
    ) -> Tensor:
        """Return (clips, axes, axes): rotations about x, y and z, then a scale per axis."""
        angles = self.max_angles * _draw_symmetric(generator, clip_count, 3)
        identity = torch.eye(3, device=angles.device)
        products = identity.roll(1, 1)[:, :, None] * identity.roll(2, 1)[:, None]
        cross = products.mT - products  # (axes, 3, 3): the cross product with each axis
        sin, cos = angles.sin()[..., None, None], angles.cos()[..., None, None]
        x, y, z = (identity + sin * cross + (1 - cos) * (cross @ cross)).unbind(1)
        scales = 1 + self._config.scale * _draw_symmetric(generator, clip_count, axis_count, 1)
        return scales * (z @ y @ x)[:, :axis_count, :axis_count]


def _apply_drift(points: Tensor, times: Tensor, generator: torch.Generator) -> Tensor:
    """Interpolate angle, scale and translation linearly between two random endpoints."""
    start, end = (5 * draw_uniform(generator, 2, 4, len(points), 1)).floor() - 2
    angle, scale, shift_x, shift_y = start.lerp(end, times)[:, :, None, None]
    angle, scale = angle * math.radians(5), 1 + 0.05 * scale
    cos, sin = scale * angle.cos(), scale * angle.sin()
    x, y, *others = points.unbind(1)
    moved = cos * x - sin * y + 0.1 * shift_x, sin * x + cos * y + 0.1 * shift_y
    return torch.stack([*moved, *others], dim=1)
