"""What CUDA graphs and compilation require of a training step, tested without a GPU."""

import copy

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from models import build_backbone
from models.backbones.network import average_persons
from models.backbones.registry import BACKBONES
from models.data.loader import BatchLoader
from models.data.sampler import TrainingSampler
from models.persons import find_present_persons
from models.recipes import apply_overrides
from models.streams import ModelConfig, Stream
from tests.models.data.test_loader import CPU, create_mixed_dataset
from tests.models.transforms.helpers import DEFAULT_RECIPE, NTU

# Two blocks have every kind of layer, and trace five times as fast as ten.
OVERRIDES = {"blocks": [[12, 1], [24, 2]], "skeleton": {"frames": 8}, "patches": {"frames": 4}}
RECIPE = apply_overrides(DEFAULT_RECIPE, OVERRIDES, "")
CASES = [*((backbone, "joint") for backbone in BACKBONES), ("stgcnpp", "jfp"), ("tcn", "jfp")]


def prepare_epoch(backbone, name):
    """Return a network with a capacity, and batches of three clips with four or five persons."""
    stream = Stream(name, ModelConfig(NTU, ("a", "b"), backbone, RECIPE, 2))
    dataset, _ = create_mixed_dataset(stream)
    sampler = TrainingSampler(dataset.person_counts, np.arange(9), np.arange(0), 0, 3, 3, seed=0)
    indices, network = sampler.sample_epoch(0), stream.build_network()
    assert sorted(dataset.person_counts[indices].sum(axis=1)) == [4, 4, 5]
    network.body.person_capacity = sampler.compute_person_capacity(1)
    return network, list(BatchLoader(dataset, CPU).generate_batches(indices.ravel(), 3, seed=0))


@pytest.mark.parametrize(("backbone", "name"), CASES)
def test_an_epoch_of_mixed_person_counts_compiles_to_one_graph(backbone, name):
    network, batches = prepare_epoch(backbone, name)
    torch.compiler.reset()

    @torch.compile(backend=(counter := CompileCounter()), fullgraph=True)
    def compute_loss(inputs, labels):
        return functional.cross_entropy(network(inputs), labels, label_smoothing=0.1)

    for batch in batches:
        compute_loss(*batch).backward()
    assert counter.frame_count == 1


@pytest.mark.parametrize(("backbone", "name"), CASES)
def test_a_step_never_reads_tensor_values_on_the_host(backbone, name):
    """Fake tensors have no values, so `item` and `nonzero` raise."""
    network, [(inputs, _), *_] = prepare_epoch(backbone, name)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert network(mode.from_tensor(inputs)).shape == (3, 2)
        network.body.person_capacity = None
        with pytest.raises(RuntimeError, match="nonzero"):
            network(mode.from_tensor(inputs))


@pytest.mark.parametrize("backbone", BACKBONES)
def test_an_exact_capacity_gives_the_logits_and_statistics_of_dynamic_shapes(backbone):
    dynamic = build_backbone(backbone, layout="coco17", in_channels=3, classes=4)
    static, clips = copy.deepcopy(dynamic), torch.randn(3, 2, 8, 17, 3)
    clips[0, 1], clips[2, 0], static.person_capacity = 0, 0, 4
    logits = []
    for network in (dynamic, static):
        torch.manual_seed(0)
        logits.append(network(clips))
    torch.testing.assert_close(*logits)
    torch.testing.assert_close(dynamic.state_dict(), static.state_dict())


def test_spare_capacity_repeats_present_persons_and_does_not_count_them():
    clips = torch.tensor([[1.0, 0], [2, 4], [0, 0], [0, 8]]).view(4, 2, 1, 1, 1)
    embedded = []

    def embed(persons):
        embedded.extend(persons.flatten().tolist())
        return persons.flatten(1)

    means = average_persons(embed, clips, find_present_persons(clips), capacity=7)
    assert embedded == [1, 2, 4, 0, 8, 1, 2] and means.flatten().tolist() == [1, 3, 0, 8]
