from dataclasses import replace

import numpy as np
import pytest
import torch

from models.data.loader import BatchLoader, ClipDataset
from models.recipes import Recipe, SkeletonInputConfig, apply_overrides
from pipeline.shards.format import ClipMetadata
from tests.models.data.helpers import FakeShards
from tests.models.transforms.helpers import DEFAULT_RECIPE, NTU, create_stream

CPU = torch.device("cpu")


def create_mixed_dataset(stream):
    """Clips of 1 to 90 frames, with one or two persons and missing joints and frames."""
    rng, arrays = np.random.default_rng(0), {}
    for index, frame_count in enumerate([1, 90, 2, 30, 31, 7, 64, 3, 45]):
        shape = (frame_count, 1 + index % 2, 25, 3)
        clip = rng.normal(size=shape).cumsum(axis=0).astype(np.float32)
        clip[rng.random(shape[:3]) < 0.1], clip[4:6] = np.nan, np.nan
        if stream.name == "jfp":
            clip = rng.normal(size=(*shape[:2], 14, 8, 8, 2)).astype(np.float16)
        arrays[str(index)] = clip
    entries = [ClipMetadata(clip_id, 0, "ab"[int(clip_id) % 3 % 2]) for clip_id in arrays]
    return ClipDataset(FakeShards(entries, arrays), stream, arrays), list(arrays.values())


@pytest.mark.parametrize("is_resident", [True, False])
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("joint", {}),
        ("bone-motion", {"sampling": "pyskl", "normalisation": "pyskl"}),
        ("bone", {"sampling": "pad", "normalisation": "agcn"}),
        ("jfp", {}),
    ],
)
def test_a_clip_has_the_same_input_in_a_batch_as_alone(name, overrides, is_resident, monkeypatch):
    monkeypatch.setattr("models.transforms.packing._CHUNK_BYTE_COUNT", {"cpu": 100_000})
    monkeypatch.setattr("models.data.loader._BLOCK_VALUE_COUNTS", {"cpu": 300_000})
    stream = create_stream(name, apply_overrides(DEFAULT_RECIPE, {"skeleton": overrides}, ""))
    dataset, arrays = create_mixed_dataset(stream)
    clips = dataset.load_resident_clips(CPU) if is_resident else None
    indices = np.array([3, 8, 0, 1, 1, 7, 2, 6, 5, 4, 3])
    inputs, labels = zip(
        *BatchLoader(dataset, CPU, clips, 2).generate_batches(indices, 3), strict=True
    )
    expected = np.stack([stream.prepare_input(arrays[index], (0, 0)) for index in indices])
    assert list(map(len, inputs)) == [3, 3, 3, 2]
    assert np.allclose(torch.cat(inputs), expected, atol=1e-4)
    assert torch.cat(labels).tolist() == (indices % 3 % 2).tolist()


@pytest.mark.parametrize("is_resident", [True, False])
def test_augmentation_depends_on_the_seed_and_not_on_autocast(is_resident):
    dataset, _ = create_mixed_dataset(create_stream("joint"))
    loader = BatchLoader(dataset, CPU, dataset.load_resident_clips(CPU) if is_resident else None)

    def load_repeats(seed):
        return torch.cat([x for x, _ in loader.generate_batches(np.ones(4, int), 2, seed)])

    with torch.autocast("cpu", torch.bfloat16):
        inputs = load_repeats(0)
    assert torch.equal(inputs, load_repeats(0)) and not torch.equal(inputs, load_repeats(1))
    assert len(inputs.unique(dim=0)) == 4


def test_each_clip_is_prepared_with_its_frame_size_and_label():
    wide = ClipMetadata("wide", 0, "b", frame_size=(200, 100))
    tall = ClipMetadata("tall", 0, "a", frame_size=(100, 200))
    recipe = Recipe(skeleton=SkeletonInputConfig(frames=1, normalisation="raw"))
    stream = create_stream("joint", recipe, replace(NTU, dimensions=2))
    dataset = ClipDataset(FakeShards([wide, tall]), stream, ["tall", "missing", "wide"])
    [(inputs, labels)] = BatchLoader(dataset, CPU).generate_batches(np.arange(2), 2)
    assert inputs[:, 0, 0, 0, :2].tolist() == [[0, -0.25], [-0.25, 0]] and labels.tolist() == [0, 1]
