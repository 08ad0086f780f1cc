"""Sampling a fixed number of frames from clips of any length.

Samplers take the (clips,) frame counts, and return (clips, views, samples) frame indices.
Training has one random view.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from models.recipes import PatchInputConfig, SkeletonInputConfig
from models.transforms.packing import PackedClips

OptionalGenerator = torch.Generator | None  # None at inference, which is deterministic
MAX_EXPORTED_PYSKL_FRAME_COUNT = 1000
_SMOOTHING_SIGMA, _SMOOTHING_RADIUS = 1.5, 5  # frames; suppresses a pose estimator's jitter
_PYSKL_TEST_SEED = 255
_POSITION_RESOLUTION = 1 << 20  # steps per frame


def get_view_count(config: SkeletonInputConfig | PatchInputConfig) -> int:
    """Return the views per clip at inference. Padding and looping produce only one."""
    return config.views if config.sampling in ("uniform", "pyskl") else 1


def draw_uniform(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, device=generator.device)


def sample_flips(frame_indices: Tensor, generator: OptionalGenerator) -> Tensor:
    """Return (clips * views,) 0 or 1: random in training, and every second view at inference."""
    clip_count, view_count = frame_indices.shape[:2]
    if generator is None:
        return (torch.arange(view_count, device=frame_indices.device) % 2).repeat(clip_count)
    return (2 * draw_uniform(generator, clip_count)).long()


def sample_uniform_positions(
    lengths: Tensor,
    sample_count: int,
    crop: float,
    generator: OptionalGenerator,
    view_count: int = 1,
) -> Tensor:
    """Return float64 fractional indices, one per equal segment of a temporal crop.

    At inference, the first three views span the clip from start to end at the mean training
    length; any others span it again at the minimum training length. A single view is longer, and
    centered.
    """
    if generator is None:
        long_count, short_count = min(view_count, 3), max(view_count - 3, 0)
        crop_factors = [0.25 if view_count == 1 else 0.5] * long_count + [1] * short_count
        starts = [np.linspace(0, 1, n) if n != 1 else [0.5] for n in (long_count, short_count)]
        table = np.array([crop_factors, np.concatenate(starts), np.arange(view_count) + 0.5])
        crop_factor, start, offsets = torch.from_numpy(table[..., None]).to(lengths.device)
        offsets = offsets / view_count
    else:
        values = draw_uniform(generator, len(lengths), 1, sample_count + 2).double()
        crop_factor, start, offsets = values.split([1, 1, sample_count], dim=2)
    length = 1 - crop * crop_factor  # a fraction of the clip
    steps = torch.arange(sample_count, device=lengths.device)
    fractions = (1 - length) * start + length * (steps + offsets) / sample_count
    lengths = lengths[:, None, None].double()
    return (fractions * lengths - 0.5).clamp(min=0).minimum(lengths - 1)


def sample_looped_indices(lengths: Tensor, sample_count: int) -> Tensor:
    """Repeat a short clip. Subsample a long clip evenly, so that it is not truncated."""
    steps, lengths = torch.arange(sample_count, device=lengths.device), lengths[:, None, None]
    return torch.where(lengths <= sample_count, steps % lengths, steps * lengths // sample_count)


def sample_pyskl_indices(
    lengths: Tensor,
    sample_count: int,
    crop: float,
    generator: OptionalGenerator,
    view_count: int = 1,
) -> Tensor:
    """Select frames as pyskl's UniformSample does. A short clip loops at its own frame rate."""
    if generator is None:
        is_exporting = torch.compiler.is_exporting()
        counts = range(1, MAX_EXPORTED_PYSKL_FRAME_COUNT + 1) if is_exporting else lengths.tolist()
        views = [_list_pyskl_test_indices(n, sample_count, crop, view_count) for n in counts]
        table = torch.from_numpy(np.stack(views)).to(lengths.device)
        return table[lengths - 1] if is_exporting else table
    values = draw_uniform(generator, len(lengths), 1, sample_count + 4)
    fraction, start, phase, noise = values.split([1, 1, 1, sample_count + 1], dim=2)
    lengths = lengths[:, None, None]
    cropped = ((1 - crop + crop * fraction) * lengths).long().clamp(min=1)
    steps = torch.arange(sample_count + 1, device=lengths.device)
    gaps = noise.argsort(dim=2) < cropped - sample_count
    bounds, next_bounds = steps * cropped // sample_count, (steps + 1) * cropped // sample_count
    indices = torch.where(
        cropped < 2 * sample_count,
        steps + torch.where(cropped < sample_count, (phase * cropped).long(), gaps.cumsum(dim=2)),
        bounds + (noise * (next_bounds - bounds)).long(),
    )
    return ((start * (lengths - cropped + 1)).long() + indices[..., :-1]) % lengths


@lru_cache(maxsize=1024)
def _list_pyskl_test_indices(
    frame_count: int, sample_count: int, crop: float, view_count: int
) -> np.ndarray:
    """Use pyskl's generator, seed and order of draws, and so select the same frames."""
    state, steps, views = np.random.RandomState(_PYSKL_TEST_SEED), np.arange(sample_count), []
    for view in range(view_count):
        length = max(int((1 - crop + crop * state.rand()) * frame_count), 1)
        start = state.randint(frame_count - length + 1)
        if length < sample_count:
            indices = steps + max(length, view_count) * view // view_count
        elif length < 2 * sample_count:  # omit single frames, each before a different sample
            gaps = state.permutation(sample_count + 1)[: length - sample_count]
            indices = steps + np.searchsorted(np.sort(gaps), steps, side="right")
        else:
            bounds = np.arange(sample_count + 1) * length // sample_count
            indices = state.randint(bounds[:-1], bounds[1:])
        views.append((start + indices) % frame_count)
    return np.stack(views)


def compute_motion_progress(points: Tensor, lengths: Tensor, weight: float) -> Tensor:
    """Return a (clips, frames) blend of cumulative motion (`weight`) and time, in frames.

    Sampled evenly in it, idle frames before or after the action get few samples, and a crop rarely
    truncates it. `points` is (clips, frames, persons, joints, axes), NaN where missing or padding.
    """
    frame_count, device = points.shape[1], points.device
    padded = functional.pad(points.flatten(2), (0, 0, 0, 1), value=math.nan)
    velocities = (padded[:, 1:] - padded[:, :-1]).nan_to_num()
    # Clamp outliers, so that a track that jumps away and back does not attract the samples.
    magnitudes = velocities.abs().sum(dim=2)
    limits = 2 * functional.pad(magnitudes, (0, 3)).topk(3, dim=1).values[:, 2:]
    velocities = velocities * (limits / magnitudes.maximum(limits).clamp(min=1e-30))[..., None]

    step_counts = (lengths[:, None] - 1).clamp(min=1)
    phases = torch.arange(frame_count + 2 * _SMOOTHING_RADIUS, device=device) - _SMOOTHING_RADIUS
    phases = phases % (2 * step_counts)
    reflected_indices = phases.minimum(2 * step_counts - 1 - phases)
    reflected = velocities[torch.arange(points.shape[0], device=device)[:, None], reflected_indices]
    smoothed = torch.zeros_like(velocities)
    for tap in range(2 * _SMOOTHING_RADIUS + 1):  # a Gaussian, whose scale cancels below
        gain = math.exp(-(((tap - _SMOOTHING_RADIUS) / _SMOOTHING_SIGMA) ** 2) / 2)
        smoothed.add_(reflected.narrow(1, tap, frame_count), alpha=gain)

    is_step = torch.arange(frame_count, device=device) < step_counts
    speeds = smoothed.unflatten(2, (-1, points.shape[-1])).square().sum(dim=3).sqrt()
    motion = (speeds.sum(dim=2) * is_step).double()
    blended = 1 - weight + weight * motion * step_counts / motion.sum(dim=1, keepdim=True)
    increments = torch.where(is_step & (limits > 0), blended, 1)
    return increments.cumsum(dim=1) - increments


def convert_progress_to_frames(clips: PackedClips, positions: Tensor) -> Tensor:
    """Invert each clip's progress at (clips, views, samples) `positions`."""
    offsets, lengths = clips.offsets[:, None, None], clips.lengths[:, None, None]
    targets = positions + offsets
    if torch.compiler.is_exporting():  # ONNX has no binary search
        counts = (clips.progress <= targets[..., None]).sum(dim=-1)
    else:
        counts = torch.searchsorted(clips.progress, targets, right=True)
    lower = (counts - 1).maximum(offsets)
    upper = (lower + 1).minimum(offsets + lengths - 1)
    start, end = clips.progress[lower], clips.progress[upper]
    fractions = torch.where(upper > lower, (targets - start) / (end - start), 0)
    # A rounding error must not mix in a neighboring frame, which would fill in missing joints.
    return lower - offsets + (fractions * _POSITION_RESOLUTION).round() / _POSITION_RESOLUTION
