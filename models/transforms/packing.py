"""Clips of different lengths in one tensor, from which batches are gathered without padding."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_CHUNK_BYTE_COUNT = {"cpu": 1 << 21, "cuda": 1 << 27}  # fits the CPU's cache; fills a GPU


@dataclass(frozen=True)
class PaddedClips:
    frames: Tensor  # (clips, frames, persons, ...)
    lengths: Tensor  # (clips,) frame counts; later frames are padding
    progress: Tensor  # (clips, frames) float64: each frame's position on the sampling axis


@dataclass(frozen=True)
class PackedClips:
    frames: Tensor  # (frames of all clips, persons, ...)
    progress: Tensor  # (frames of all clips,) increasing: a clip's offset plus its own progress
    offsets: Tensor  # (clips,) the index of each clip's first frame
    lengths: Tensor  # (clips,)
    person_count: int | None = None  # to gather; None: all

    def select_clips(self, indices: Tensor, person_count: int | None = None) -> "PackedClips":
        offsets, lengths = self.offsets[indices], self.lengths[indices]
        return replace(self, offsets=offsets, lengths=lengths, person_count=person_count)

    def gather_frames(self, frame_indices: Tensor) -> Tensor:
        """Map (clips, views, frames) indices to (clips * views, persons, frames, ...) values."""
        rows = self._get_rows(frame_indices)
        return self.frames.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)

    def interpolate_frames(self, positions: Tensor) -> Tensor:
        """As `gather_frames`, for fractional indices into frames of shape (persons, _, _)."""
        lower, upper = positions.floor().long(), positions.ceil().long()
        weights = (positions - lower).float().flatten(0, 1)[:, None, :, None]
        if torch.compiler.is_exporting() or not positions.is_cpu:
            frames = self.gather_frames(lower) * (1 - weights[..., None])
            return frames.addcmul_(self.gather_frames(upper), weights[..., None])
        # One pass that prefetches its rows, and so takes half the time.
        rows = torch.stack([self._get_rows(lower), self._get_rows(upper)], dim=3)
        weights = torch.cat([1 - weights, weights], dim=3).expand_as(rows).reshape(-1, 2)
        table = self.frames.flatten(0, 1).flatten(1)
        sums = functional.embedding_bag(
            rows.view(-1, 2), table, mode="sum", per_sample_weights=weights
        )
        return sums.view(*rows.shape[:3], *self.frames.shape[2:])

    def _get_rows(self, frame_indices: Tensor) -> Tensor:
        """Return (clips * views, persons, frames) indices into the flattened frames and persons."""
        stored_count = self.frames.shape[1]
        first_rows = (self.offsets[:, None, None] + frame_indices).flatten(0, 1) * stored_count
        persons = torch.arange(self.person_count or stored_count, device=first_rows.device)
        return first_rows[:, None] + persons[:, None]


def create_padded_clips(frames: Tensor, lengths: Tensor) -> PaddedClips:
    """Return clips whose sampling axis is time."""
    steps = torch.arange(frames.shape[1], dtype=torch.float64, device=frames.device)
    return PaddedClips(frames, lengths, steps.expand(frames.shape[0], -1))


def pack_single_clip(clip: PaddedClips) -> PackedClips:
    offsets = torch.zeros_like(clip.lengths)
    return PackedClips(clip.frames[0], clip.progress[0], offsets, clip.lengths)


def pack_clips(
    load_chunk: Callable[[np.ndarray], PaddedClips],
    frame_counts: np.ndarray,
    frame_byte_count: int,
    device: torch.device,
) -> PackedClips:
    """Pack clips that `load_chunk` returns by index, with at most `frame_counts` frames each."""
    order = frame_counts.argsort(kind="stable")  # similar lengths need little padding
    ends, total = frame_counts[order].cumsum(), int(frame_counts.sum())
    offsets = np.empty_like(ends)
    offsets[order] = ends - frame_counts[order]
    packed = None
    frame_limit = _CHUNK_BYTE_COUNT[device.type] // frame_byte_count
    for indices in _split_into_chunks(order, frame_counts, frame_limit):
        chunk = load_chunk(indices)
        packed = packed or PackedClips(
            chunk.frames.new_empty(total, *chunk.frames.shape[2:]),
            chunk.progress.new_empty(total),
            torch.from_numpy(offsets).to(device),
            chunk.lengths.new_empty(len(order)),
        )
        is_stored = np.arange(chunk.frames.shape[1]) < frame_counts[indices, None]
        rows = torch.from_numpy(np.flatnonzero(is_stored)).to(device)
        span = slice(offsets[indices[0]], offsets[indices[0]] + len(rows))
        torch.index_select(chunk.frames.flatten(0, 1), 0, rows, out=packed.frames[span])
        packed.progress[span] = (packed.offsets[indices, None] + chunk.progress).flatten()[rows]
        packed.lengths[indices] = chunk.lengths
    assert packed, "expected at least one clip"
    return packed


def _split_into_chunks(
    order: np.ndarray, frame_counts: np.ndarray, frame_limit: int
) -> Iterator[np.ndarray]:
    start = 0
    for end, frame_count in enumerate(frame_counts[order].tolist()):
        if end > start and (end + 1 - start) * frame_count > frame_limit:
            yield order[start:end]
            start = end
    yield order[start:]
