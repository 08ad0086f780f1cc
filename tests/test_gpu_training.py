"""Checks of the trainer that need a real GPU."""

import copy
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

from models import build_backbone
from models.backbones.registry import BACKBONES
from models.data.loader import BatchLoader
from models.recipes import VideoInputConfig
from models.training.acceleration import capture_network
from models.transforms.images import crop_video_frames
from tests.helpers import run_jolo
from tests.models.data.test_loader import CPU, create_mixed_dataset
from tests.models.training.test_train import write_skeleton_shards
from tests.models.transforms.helpers import create_stream
from tests.test_gpu import gpu  # noqa: F401

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("is_resident", [True, False])
@pytest.mark.parametrize("name", ["bone", "jfp"])
def test_inputs_agree_with_the_cpu(name, is_resident):
    dataset, _ = create_mixed_dataset(create_stream(name))
    clips = dataset.load_resident_clips(CUDA) if is_resident else None
    expected, actual = (
        torch.cat([inputs.cpu() for inputs, _ in loader.generate_batches(np.arange(9), 4)])
        for loader in (BatchLoader(dataset, CPU), BatchLoader(dataset, CUDA, clips))
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_video_crops_agree_with_the_cpu():
    frames, config = torch.randint(256, (2, 3, 48, 48, 3), dtype=torch.uint8), VideoInputConfig()
    actual = crop_video_frames(frames.to(CUDA), config, None).cpu()
    torch.testing.assert_close(actual, crop_video_frames(frames, config, None), atol=2, rtol=0)
    assert crop_video_frames(frames.to(CUDA), config, torch.Generator(CUDA)).shape == frames.shape


@pytest.mark.parametrize("name", ["joint", "jfp"])
def test_a_captured_step_and_its_input_never_synchronize(name, capsys):
    dataset, _ = create_mixed_dataset(stream := create_stream(name))
    loader, network = (
        BatchLoader(dataset, CUDA, dataset.load_resident_clips(CUDA)),
        stream.build_network(),
    )
    batches, network.body.person_capacity = loader.generate_batches(np.arange(400) % 9, 8, 0), 12
    capture_network(network.to(CUDA), next(batches)[0].clone(), "bf16-mixed")
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for inputs, labels in batches:
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(network(inputs).float(), labels)).backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite() and "capture failed" not in capsys.readouterr().err


@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_captured_network_trains_as_an_eager_one(backbone, capsys):
    eager = build_backbone(backbone, layout="coco17", in_channels=3, classes=4).to(CUDA)
    eager.person_capacity, clips = 4, torch.randn(2, 3, 2, 8, 17, 3, device=CUDA)
    clips[0, 1:, 1], clips[1, :2, 1] = 0, 0
    capture_network(captured := copy.deepcopy(eager), clips[0].clone(), "32-true")
    for network in (eager, captured):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(network.parameters(), 1e-3)
        for batch in clips.flip(0):
            optimizer.zero_grad()
            network(batch).square().mean().backward()
            optimizer.step()
    assert "capture failed" not in capsys.readouterr().err
    expected, actual = (
        torch.cat([parameter.grad.flatten() for parameter in network.parameters()])
        for network in (eager, captured)
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()
    torch.testing.assert_close(eager.state_dict(), captured.state_dict(), atol=1e-2, rtol=1e-2)


def test_train_captures_its_step(tmp_path, monkeypatch):
    replay = Mock(side_effect=torch.cuda.CUDAGraph.replay)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replay(graph))
    shards = write_skeleton_shards(tmp_path / "shards")
    options = ["--out", tmp_path / "run", "--stream", "joint", "--epochs", 60, "--device", "cuda"]
    run_jolo("train", "--data", shards, *options)
    assert replay.call_count == 2 * 60  # a forward and a backward pass in each epoch's one step


def test_a_network_that_cannot_be_captured_trains_eagerly(capsys):
    """This is the last test, because a failed capture leaks its memory pool."""

    class SynchronizingLinear(nn.Linear):
        def forward(self, x):
            return nn.functional.dropout(super().forward(x), 0.1) * x.max().item()

    network, inputs = SynchronizingLinear(4, 2).to(CUDA), torch.ones(8, 4, device=CUDA)
    capture_network(network, inputs, "32-true")
    network(inputs).sum().backward()
    assert network.weight.grad.any() and capsys.readouterr().err.count("\n") == 1
