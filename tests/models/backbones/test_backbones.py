import copy
import subprocess
import sys

import pytest
import torch

from models import build_backbone
from models.backbones.graph import build_agcn_adjacency, build_stgcn_adjacency
from models.backbones.layers import TemporalConv, fold_batch_norms
from models.backbones.registry import BACKBONES
from models.run import Run
from pipeline.poses.layouts import LAYOUTS
from tests.helpers import PROJECT_DIRECTORY, run_jolo

parametrize_backbones = pytest.mark.parametrize("name", BACKBONES)


def build_randomized_backbone(name, **options):
    """Build a network in which no layer is disabled by a near-zero initial weight."""
    torch.manual_seed(0)
    network = build_backbone(name, **{"layout": "coco17", "in_channels": 3, "classes": 4} | options)
    for key, parameter in network.named_parameters():
        if "norm" in key or "strength" in key or key.endswith("bias"):
            parameter.data += 0.2 * torch.rand_like(parameter)
    for _ in range(20):
        network(torch.randn(2, 2, 4, 17, 3))
    return network.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "layout", "in_channels", "class_count", "expected"),
    [
        ("stgcn", "kinect25", 3, 60, 3_098_832),
        ("stgcn", "openpose18", 3, 400, 3_177_140),
        ("stgcn", "jolo14", 64, 60, 3_099_316),
        ("agcn", "kinect25", 3, 60, 3_469_510),
        ("agcn", "jolo14", 64, 60, 3_477_108),
        ("stgcnpp", "kinect25", 3, 60, 1_403_144),
        ("stgcnpp", "coco17", 3, 60, 1_393_016),
        ("ctrgcn", "kinect25", 3, 120, 1_462_092),
    ],
)
def test_parameter_counts_match_the_papers(name, layout, in_channels, class_count, expected):
    network = build_backbone(name, layout=layout, in_channels=in_channels, classes=class_count)
    assert sum(parameter.numel() for parameter in network.parameters()) == expected


@pytest.mark.parametrize(
    ("build_graph", "layout", "edge_counts", "sums"),
    [
        (build_stgcn_adjacency, "kinect25", [25, 40, 8], [8.95, 13.3, 2.75]),
        (build_stgcn_adjacency, "openpose18", [18, 25, 9], [6.6667, 8.5833, 2.75]),
        (build_stgcn_adjacency, "jolo14", [14, 19, 7], [5.25, 6.4167, 2.3333]),
        (build_agcn_adjacency, "kinect25", [25, 24, 24], [25, 24, 20]),
        (build_agcn_adjacency, "jolo14", [14, 13, 13], [14, 13, 9]),
    ],
)
def test_graphs_match_the_released_code(build_graph, layout, edge_counts, sums):
    subsets = build_graph(LAYOUTS[layout])
    assert subsets.count_nonzero(dim=(1, 2)).tolist() == edge_counts
    assert subsets.sum(dim=(1, 2)).tolist() == pytest.approx(sums, abs=1e-3)


@parametrize_backbones
@pytest.mark.parametrize(("layout", "in_channels"), [("mediapipe33", 3), ("jolo14", 128)])
def test_all_gradients_are_finite_with_one_person(name, layout, in_channels):
    network = build_backbone(name, layout=layout, in_channels=in_channels, classes=3)
    logits = network(torch.randn(2, 1, 7, len(LAYOUTS[layout].joints), in_channels))
    assert logits.shape == (2, 3)
    logits.square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@parametrize_backbones
def test_absent_persons_are_skipped_and_batch_norm_folding_preserves_logits(name):
    network, clips, batch_sizes = build_randomized_backbone(name), torch.randn(3, 2, 8, 17, 3), []
    clips[1:, 1] = 0
    getattr(network, "embedding", network.blocks).register_forward_pre_hook(
        lambda _, inputs: batch_sizes.append(len(inputs[0]))
    )
    logits = network(clips)
    assert batch_sizes == [4]
    assert torch.allclose(network(clips[1:2, :1]), logits[1:2], atol=1e-4, rtol=1e-4)
    fold_batch_norms(folded := copy.deepcopy(network))
    assert torch.allclose(folded(clips), logits, atol=1e-4, rtol=1e-3)
    assert network(torch.zeros(1, 2, 8, 17, 3)).isfinite().all()


def test_count_absent_includes_an_all_zero_person_in_the_average():
    skipping = build_randomized_backbone("stgcn")
    counting = build_randomized_backbone("stgcn", count_absent=True)
    person = torch.randn(1, 1, 8, 17, 3)
    expected = (skipping(person) + skipping(torch.zeros_like(person))) / 2
    assert torch.allclose(counting(person), expected, atol=1e-5)


def test_an_invalid_input_shape_reports_the_expected_shape():
    network = build_backbone("stgcn", layout="coco17", in_channels=3, classes=2)
    with pytest.raises(ValueError, match=r"17, 3\), got \(1, 1, 8, 18, 3\)"):
        network(torch.ones(1, 1, 8, 18, 3))


def test_dilated_convolution_gradients_are_correct_in_mixed_precision():
    torch.manual_seed(0)
    conv, x = TemporalConv(21, 21, kernel=3, dilation=2, norm=False), torch.randn(3, 12, 33, 21)
    conv.to(memory_format=torch.channels_last)
    gradients = []
    for mixed in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            loss = conv(x.bfloat16() if mixed else x).float().square().sum()
        gradients += torch.autograd.grad(loss, conv.conv.weight)
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[0].norm()


@pytest.mark.parametrize("frame_count", [1, 7, 12])
@pytest.mark.parametrize(("kernel", "dilation"), [(3, 2), (3, 3), (3, 4), (5, 2)])
@pytest.mark.parametrize("stride", [1, 2])
def test_dilated_convolutions_match_pytorch_in_training(frame_count, kernel, dilation, stride):
    conv = TemporalConv(4, 6, kernel=kernel, stride=stride, dilation=dilation, norm=False)
    x = torch.randn(2, frame_count, 5, 4)
    torch.testing.assert_close(conv(x), conv.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


def test_the_example_backbone_trains_and_predicts(dataset, shards, quick_recipe, tmp_path):
    example = [sys.executable, PROJECT_DIRECTORY / "examples/custom_backbone.py"]
    options = ["--data", shards, "--out", tmp_path, "--recipe", quick_recipe, "--stream", "joint"]
    subprocess.run([*example, "train", "--backbone", "gru", *options], check=True)
    assert "body.gru.weight_ih_l0" in Run.open(tmp_path).load_weights("joint")
    arguments = ["predict", tmp_path, dataset / "squat/s0-0.npz"]
    assert "squat" in subprocess.check_output([*example, *arguments], text=True).split("\n", 1)[1]
    assert "unknown backbone 'gru'" in run_jolo(*arguments, status=1).output


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_dropout_randomizes_training_logits(dropout):
    network = build_backbone("stgcn", layout="coco17", in_channels=3, classes=4, dropout=dropout)
    clips = torch.randn(2, 1, 4, 17, 3)
    assert torch.equal(network(clips), network(clips)) == (dropout == 0)


def test_quick_initialization_ignores_pose_scores():
    network = build_backbone("stgcnpp-small", layout="coco17", in_channels=3, classes=4)
    network.init_weights(has_pose_scores=True)
    clips = torch.randn(2, 1, 4, 17, 3, requires_grad=True)
    network(clips).square().sum().backward()
    assert clips.grad[..., :2].any(dim=2).all() and not clips.grad[..., 2].any()
