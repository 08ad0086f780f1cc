"""Embeddings of stored clips, cached by the encoder and the content of the frames."""

import io
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched

import numpy as np
from tqdm import tqdm

from models.appearance.encoder import AppearanceEncoder
from pipeline.shards.reader import Shards
from pipeline.utils.digests import hash_values
from pipeline.utils.files import get_cache_directory, write_atomically
from pipeline.utils.terminal import get_progress_interval

_CACHE_VERSION = 1  # increment it with any change to the embeddings
_BATCH_SIZES = {"cpu": 1, "cuda": 16}  # clips; one fits the CPU's caches


def load_or_compute_embeddings(
    shards: Shards, clip_ids: Sequence[str], encoder: AppearanceEncoder
) -> np.ndarray:
    """Return (clips, features)."""
    config = encoder.config
    key = hash_values(_CACHE_VERSION, config.revision, config.views, encoder.int8)
    directory = get_cache_directory() / "embeddings" / f"{key:016x}"
    assert config.revision and config.feature_count
    embeddings, missing = np.empty((len(clip_ids), config.feature_count), np.float32), []
    for row, clip_id in enumerate(clip_ids):
        content = shards.entry(clip_id, "frames").content, shards.get_checksum(clip_id, "frames")
        path = directory / f"{hash_values(content):016x}.npy"
        with suppress(OSError, ValueError, EOFError):  # a missing or corrupt entry is computed
            embeddings[row] = np.load(path, allow_pickle=False)
            continue
        missing.append((row, path))
    interval = get_progress_interval()
    progress = tqdm(missing, "Embedding", unit="clip", mininterval=interval, disable=not missing)
    for batch in batched(progress, _BATCH_SIZES[encoder.device.type]):
        clips = [shards.read(clip_ids[row], "frames") for row, _ in batch]
        for (row, path), embedding in zip(batch, encoder.embed_clips(clips), strict=True):
            embeddings[row] = embedding
            np.save(buffer := io.BytesIO(), embedding)
            write_atomically(path, buffer.getbuffer())
    return embeddings
