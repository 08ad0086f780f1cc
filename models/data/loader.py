"""Batches of one stream: from clips that stay on the device if they fit, else from the shards."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from models.devices import get_memory_budget
from models.streams import Stream
from models.transforms.images import crop_video_frames, sample_video_frames
from models.transforms.packing import PackedClips
from models.transforms.sampling import OptionalGenerator
from pipeline.errors import JoloError
from pipeline.shards.reader import Shards
from pipeline.utils.interrupts import defer_interrupts
from pipeline.utils.process_pool import count_usable_cores

Batch = tuple[Tensor, Tensor]  # inputs and labels
_CPU = torch.device("cpu")
# Of the inputs that are sampled together, which amortizes the calls and kernel launches.
_BLOCK_VALUE_COUNTS = {"cpu": 1 << 21, "cuda": 1 << 24}


def read_labels(shards: Shards, ids: Iterable[str], classes: Sequence[str]) -> np.ndarray:
    class_indices = {name: index for index, name in enumerate(classes)}
    labels = [shards.entry(clip_id).label for clip_id in ids]
    if unknown_labels := set(labels) - class_indices.keys():
        label = min(unknown_labels)
        raise JoloError(f"{shards.directory}: the run was not trained on class {label!r}")
    return np.array([class_indices[label] for label in labels], np.int64)


class ClipDataset:
    """The clips in `ids` that have the stream's modality."""

    def __init__(self, shards: Shards, stream: Stream, ids: Iterable[str]) -> None:
        self._shards, self.stream = shards, stream
        available_ids = set(shards.ids_with(stream.modality))
        self.ids = [clip_id for clip_id in ids if clip_id in available_ids]
        self.labels = read_labels(shards, self.ids, stream.model_config.classes)
        self.class_count = len(stream.model_config.classes)
        self._frame_sizes = np.array([shards.entry(i).frame_size for i in self.ids])
        shapes = [(*shards.shape(i, stream.modality), 1)[:2] for i in self.ids]
        self._frame_counts, person_counts = np.array(shapes, np.int64).reshape(-1, 2).T
        self.person_counts = person_counts.clip(max=stream.model_config.persons)

    def __len__(self) -> int:
        return len(self.ids)

    def load_resident_clips(self, device: torch.device) -> PackedClips | None:
        """Return every clip on `device`, or None if they exceed its budget or are JPEG images."""
        if self.stream.name == "rgb":
            return None
        if self._frame_counts.sum() * self.stream.frame_byte_count > get_memory_budget(device):
            return None
        return self._pack_clips(np.arange(len(self)), device) if self.ids else None

    def read_batch(self, indices: np.ndarray, generator: OptionalGenerator = None) -> Tensor:
        """Read network inputs from the shards. With `generator`, apply training augmentation.

        `rgb` frames are not cropped yet, because `BatchLoader` does that on its device.
        """
        if self.stream.name != "rgb":
            return self.stream.sampler(self._pack_clips(indices, _CPU), generator).contiguous()
        clips = list(map(self._read_clip, indices))
        return sample_video_frames(clips, self.stream.model_config.recipe.video, generator)

    def _read_clip(self, index: int) -> np.ndarray:
        return self._shards.read(self.ids[index], self.stream.modality)

    def _pack_clips(self, indices: np.ndarray, device: torch.device) -> PackedClips:
        return self.stream.pack_clips(
            lambda index: self._read_clip(indices[index]),
            self._frame_counts[indices],
            self._frame_sizes[indices],
            device,
        )


def _create_generator(seed: int | None, device: torch.device) -> OptionalGenerator:
    return None if seed is None else torch.Generator(device).manual_seed(seed)


def _plan_blocks(
    person_counts: np.ndarray, person_limit: int, block_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the clips' order by block and person count, and their (clips, persons) block rows.

    The rows are those of `_stack_persons`, so absent persons share row 0.
    """
    block_starts = np.arange(len(person_counts)) // block_size * block_size
    order = np.lexsort((person_counts, block_starts))
    offsets = person_counts[order].cumsum() - person_counts[order]
    first_rows = (1 + offsets - offsets[block_starts])[order.argsort()]
    persons = np.arange(person_limit)
    return order, (first_rows[:, None] + persons) * (persons < person_counts[:, None])


def _stack_persons(groups: Sequence[Tensor]) -> Tensor:
    """Return a row of zeros, then a row per person of each (clips, persons, ...) group."""
    row_counts = [math.prod(group.shape[:2]) for group in groups]
    block = groups[0].new_empty(1 + sum(row_counts), *groups[0].shape[2:])
    block[0] = 0
    for rows, group in zip(block[1:].split(row_counts), groups, strict=True):
        rows.view(group.shape).copy_(group)
    return block


class BatchLoader:
    """Produces batches on `device`."""

    def __init__(
        self,
        dataset: ClipDataset,
        device: torch.device,
        resident_clips: PackedClips | None = None,
        worker_count: int | None = None,
    ) -> None:
        """Without `resident_clips`, `worker_count` threads read batches ahead."""
        self.dataset, self.device, self._resident_clips = dataset, device, resident_clips
        if worker_count is None:  # on the CPU, the network uses every core
            worker_count = min(count_usable_cores(), 8) if device.type == "cuda" else 0
        self._worker_count = worker_count

    def generate_batches(
        self, indices: np.ndarray, batch_size: int, seed: int | None = None
    ) -> Iterator[Batch]:
        """Yield the clips at `indices` in order. A `seed` enables training augmentation."""
        if not len(indices):
            return
        # Indices and labels are uploaded once: a copy from pageable memory waits for the GPU.
        labels = torch.from_numpy(self.dataset.labels[indices]).to(self.device).split(batch_size)
        generate = self._sample_batches if self._resident_clips else self._prefetch_batches
        # The seed differs from those that sample the batches.
        crop_generator = _create_generator(
            None if seed is None else seed + len(indices), self.device
        )
        stream = self.dataset.stream
        for inputs, batch_labels in zip(generate(indices, batch_size, seed), labels, strict=True):
            inputs = inputs.to(self.device, non_blocking=True)
            if stream.name == "rgb":
                inputs = crop_video_frames(inputs, stream.model_config.recipe.video, crop_generator)
            yield inputs, batch_labels

    def _sample_batches(
        self, indices: np.ndarray, batch_size: int, seed: int | None
    ) -> Iterator[Tensor]:
        """Sample blocks of batches, grouped by person count so that absent persons cost nothing."""
        stream, clips, device = self.dataset.stream, self._resident_clips, self.device
        assert clips
        sampler, generator = stream.build_sampler().to(device), _create_generator(seed, device)
        person_counts = self.dataset.person_counts[indices]
        person_limit, *person_shape = stream.input_shape
        view_divisor = 1 if seed is None else stream.view_count  # training has one view
        value_count = person_counts.mean() * math.prod(person_shape) / view_divisor
        batch_count = int(_BLOCK_VALUE_COUNTS[device.type] / (batch_size * value_count))
        block_size = batch_size * max(batch_count, 1)
        order, rows = _plan_blocks(person_counts, person_limit, block_size)
        table = torch.from_numpy(np.column_stack([indices[order], rows])).to(device)
        for start in range(0, len(indices), block_size):
            span, groups, end = slice(start, start + block_size), [], 0
            for person_count, clip_count in sorted(Counter(person_counts[span].tolist()).items()):
                group = table[span, 0][end : (end := end + clip_count)]
                with torch.autocast(device.type, enabled=False):  # the consumer's may be active
                    groups.append(sampler(clips.select_clips(group, person_count), generator))
            block = _stack_persons(groups)
            for batch in table[span, 1:].split(batch_size):
                yield block.index_select(0, batch.flatten()).unflatten(0, batch.shape)

    def _prefetch_batches(
        self, indices: np.ndarray, batch_size: int, seed: int | None
    ) -> Iterator[Tensor]:
        def read_batch(start: int) -> Tensor:
            generator = _create_generator(None if seed is None else seed + start, _CPU)
            with torch.autocast("cpu", enabled=False):
                inputs = self.dataset.read_batch(indices[start : start + batch_size], generator)
            return inputs.pin_memory() if self.device.type == "cuda" else inputs

        starts = iter(range(0, len(indices), batch_size))
        if not self._worker_count:
            yield from map(read_batch, starts)
            return
        pending: deque[Future[Tensor]] = deque()
        with ThreadPoolExecutor(self._worker_count, initializer=self._initialize_thread) as pool:
            while True:
                with defer_interrupts():
                    for start in islice(starts, self._worker_count + 1 - len(pending)):
                        pending.append(pool.submit(read_batch, start))
                    if not pending:
                        return
                    inputs = pending.popleft().result()
                yield inputs

    def _initialize_thread(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device.index or 0)  # or pinning would use the first GPU
            torch.set_num_threads(1)  # the workers already use every core
