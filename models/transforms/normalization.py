"""Normalization of a batch of skeleton clips to a common coordinate system.

A normalizer takes and returns (clips, frames, persons, joints, 2 or 3) coordinates, NaN where
missing. `sizes` is the (clips, 2) width and height of the frames, 0 where unknown.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.poses.layouts import Layout

_Z_AXIS, _X_AXIS = (0.0, 0.0, 1.0), (1.0, 0.0, 0.0)


def _average_visible(values: Tensor) -> Tensor:
    """Average over axis 1, ignoring NaN. The result is 0 where all values are NaN."""
    return values.nan_to_num().sum(dim=1) / (~values.isnan()).sum(dim=1).clamp(min=1)


def _compute_mean_vector(person: Tensor, layout: Layout, start: str, end: str) -> Tensor:
    """Return (clips, axes) mean vectors from joint `start` to `end`, zero if either is missing."""
    if not {start, end} <= set(layout.joints):
        return torch.zeros_like(person[:, 0, 0])
    start_index, end_index = map(layout.joints.index, (start, end))
    return _average_visible(person[:, :, end_index] - person[:, :, start_index])


def _transform_points(points: Tensor, matrices: Tensor) -> Tensor:
    return (points.flatten(1, 3) @ matrices.mT).view_as(points)


def _normalize_body(points: Tensor, layout: Layout, sizes: Tensor) -> Tensor:
    """Center and scale by the first person and, in 3D, rotate about y to face the camera."""
    person = points[:, :, 0]
    joints, parents = map(list, zip(*layout.bones, strict=True))
    bone_lengths = (person[:, :, joints] - person[:, :, parents]).square().sum(dim=-1).sqrt()
    scales = 5 * _average_visible(bone_lengths.flatten(1))
    centers = torch.where(
        person[:, :, layout.center].isnan().all(dim=1),
        _average_visible(person.flatten(1, 2)),
        _average_visible(person[:, :, layout.center]),
    )
    points = points - centers[:, None, None, None]
    points = points / torch.where(scales > 0, scales, 1)[:, None, None, None, None]
    if points.shape[-1] == 2:
        return points
    across = _compute_mean_vector(person, layout, "right_shoulder", "left_shoulder")
    x, _, z = (across + _compute_mean_vector(person, layout, "right_hip", "left_hip")).unbind(1)
    radii = (x * x + z * z).sqrt()
    cos, sin = torch.where(radii > 0, x / radii, 1), torch.where(radii > 0, z / radii, 0)
    zero, one = torch.zeros_like(x), torch.ones_like(x)
    yaw = torch.stack([cos, zero, sin, zero, one, zero, -sin, zero, cos], dim=1)
    return _transform_points(points, yaw.view(-1, 3, 3))


def _normalize_pixels(points: Tensor, sizes: Tensor) -> Tensor:
    """Map pixels to [-0.5, 0.5]. If a size is unknown, use the clip's maximum coordinates."""
    maxima = points.nan_to_num(-1e30).flatten(1, 3).amax(dim=1)
    extents = torch.where(sizes.amin(dim=1, keepdim=True) > 0, sizes, maxima)
    return points / extents[:, None, None, None] - 0.5


def _normalize_raw(points: Tensor, layout: Layout, sizes: Tensor) -> Tensor:
    """ST-GCN's input: 3D coordinates stay in meters."""
    return points if points.shape[-1] == 3 else _normalize_pixels(points, sizes)


def _build_alignment(directions: Tensor, target: Tensor) -> Tensor:
    """Return the shortest rotations from (clips, 3) `directions` to `target`, as two reflections.

    A zero direction gives the identity, and an opposite one a half turn.
    """
    bisectors = functional.normalize(directions.double(), dim=1) + target.double()
    bisectors = torch.where((bisectors == 0).all(dim=1, keepdim=True), target.roll(1), bisectors)
    first, second = (
        torch.eye(3, device=target.device) - 2 * normal[..., None] * normal[..., None, :]
        for normal in (functional.normalize(bisectors, dim=1).float(), target)
    )
    return second @ first


def _align_skeleton(points: Tensor, layout: Layout, per_frame: bool) -> Tensor:
    """Center on the spine, and align the first visible frame's spine to z and shoulders to x."""
    spine = layout.joints.index("spine") if "spine" in layout.joints else layout.center
    frames = (~points[:, :, 0, spine, 0].isnan()).int().argmax(dim=1)
    first_frames = torch.arange(points.shape[0], device=points.device)[:, None], frames[:, None]
    origins = points if per_frame else points[first_frames].nan_to_num()
    points = points - origins[:, :, :1, spine, None]
    alignments = (("mid_hip", "spine", _Z_AXIS), ("right_shoulder", "left_shoulder", _X_AXIS))
    for start, end, target in alignments:
        directions = _compute_mean_vector(points[first_frames][:, :, 0], layout, start, end)
        points = _transform_points(points, _build_alignment(directions, points.new_tensor(target)))
    return points


def _normalize_agcn(points: Tensor, layout: Layout, sizes: Tensor) -> Tensor:
    if points.shape[-1] == 2:
        return _normalize_pixels(points, sizes) * points.new_tensor([1, -1])
    return _align_skeleton(points, layout, per_frame=True)


def _normalize_pyskl(points: Tensor, layout: Layout, sizes: Tensor) -> Tensor:
    if points.shape[-1] == 2:
        return 2 * _normalize_pixels(points, sizes)
    return _align_skeleton(points, layout, per_frame=False)


NORMALIZERS: dict[str, Callable[[Tensor, Layout, Tensor], Tensor]] = {
    "body": _normalize_body,
    "raw": _normalize_raw,
    "agcn": _normalize_agcn,
    "pyskl": _normalize_pyskl,
    "unit": _normalize_raw,  # shifted to [0, 1] after augmentation, which is about the origin
}
