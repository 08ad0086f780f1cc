"""Conversion of pyskl and mmaction2 checkpoints, against a functional reference implementation.

`make bench` makes the same comparison with mmaction2 itself.
"""

import numpy as np
import pytest
import torch
from torch.nn import functional

from models import build_backbone
from models.recipes import Recipe
from models.run import Run
from models.streams import ModelConfig, Stream
from models.training.checkpoint_conversion import convert_external_checkpoint
from models.training.pretrained import load_pretrained_weights
from pipeline.config import FeatureConfig
from pipeline.errors import JoloError
from pipeline.poses.layouts import LAYOUTS, Layout
from tests.helpers import run_jolo

WIDTHS = (64, 64, 64, 64, 128, 128, 128, 256, 256, 256)
HAND = Layout(
    "hand",
    tuple("abcdefghijklmnopqrstu"),
    (0, 0, 1, 2, 3, 0, 5, 6, 7, 0, 9, 10, 11, 0, 13, 14, 15, 0, 17, 18, 19),
)


class ReferenceNetwork:
    """The external forward pass. Each weight is created on first use, under its external key."""

    def __init__(self, multi_scale, head, widths=WIDTHS, norm_per_person=False):
        self.state, self.multi_scale, self.head = {}, multi_scale, head
        self.widths, self.norm_per_person = widths, norm_per_person

    def get_weight(self, name, *shape, scale=0.1, mean=0):
        return self.state.setdefault(name, mean + scale * torch.randn(shape))

    def apply_conv(self, name, x, width, kernel=1, stride=1, dilation=1):
        scale = (x.shape[1] * kernel) ** -0.5
        weight = self.get_weight(f"{name}.weight", width, x.shape[1], kernel, 1, scale=scale)
        padding, bias = (dilation * (kernel - 1) // 2, 0), self.get_weight(f"{name}.bias", width)
        return functional.conv2d(x, weight, bias, (stride, 1), padding, (dilation, 1))

    def apply_norm(self, name, x):
        means = {"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}
        return functional.batch_norm(
            x, *(self.get_weight(f"{name}.{k}", x.shape[1], mean=m) for k, m in means.items())
        )

    def apply_branches(self, name, x, stride):
        branch_width, parts = x.shape[1] // 6, []
        for i, width in enumerate([x.shape[1] - 5 * branch_width] + [branch_width] * 4):
            y = self.apply_norm(
                f"{name}.branches.{i}.1", self.apply_conv(f"{name}.branches.{i}.0", x, width)
            ).relu()
            if i < 4:
                parts.append(
                    self.apply_conv(f"{name}.branches.{i}.3.conv", y, width, 3, stride, i + 1)
                )
        parts.append(functional.max_pool2d(y, (3, 1), (stride, 1), (1, 0)))
        parts.append(self.apply_conv(f"{name}.branches.5", x, branch_width, stride=stride))
        y = self.apply_norm(f"{name}.transform.0", torch.cat(parts, 1)).relu()
        return self.apply_conv(f"{name}.transform.2", y, x.shape[1])

    def apply_block(self, name, x, width, is_first):
        changes_width, joint_count = x.shape[1] != width, x.shape[3]
        stride = 2 if changes_width and not is_first else 1
        graph = self.get_weight(f"{name}.gcn.A", 3, joint_count, joint_count)
        if not self.multi_scale:
            graph = graph * self.get_weight(f"{name}.gcn.PA", 3, joint_count, joint_count, mean=1)
        y = self.apply_conv(f"{name}.gcn.conv", x, 3 * width).unflatten(1, (3, width))
        y = self.apply_norm(f"{name}.gcn.bn", torch.einsum("nkctv,kvw->nctw", y, graph))
        if self.multi_scale:
            y += (
                self.apply_norm(
                    f"{name}.gcn.down.1", self.apply_conv(f"{name}.gcn.down.0", x, width)
                )
                if changes_width
                else x
            )
            y = self.apply_branches(f"{name}.tcn", y.relu(), stride)
        else:
            y = self.apply_conv(f"{name}.tcn.conv", y.relu(), width, 9, stride)
        if stride == 2:
            x = self.apply_norm(
                f"{name}.residual.bn", self.apply_conv(f"{name}.residual.conv", x, width, stride=2)
            )
        return (self.apply_norm(f"{name}.tcn.bn", y) + (0 if is_first else x)).relu()

    def __call__(self, clips):
        x = clips.permute(0, 1, 3, 4, 2)  # (clips, persons, joints, channels, frames)
        rows = x.flatten(1, 3) if self.norm_per_person else x.flatten(0, 1).flatten(1, 2)
        x = self.apply_norm("backbone.data_bn", rows).reshape(-1, *x.shape[2:]).permute(0, 2, 3, 1)
        for i, width in enumerate(self.widths):
            x = self.apply_block(f"backbone.gcn.{i}", x, width, is_first=not i)
        pooled = x.mean(dim=(2, 3)).unflatten(0, clips.shape[:2]).mean(dim=1)
        weight = self.get_weight(f"{self.head}.weight", 60, self.widths[-1])
        return pooled @ weight.T + self.get_weight(f"{self.head}.bias", 60)


@pytest.mark.parametrize(
    ("name", "head"), [("stgcn", "cls_head.fc"), ("stgcnpp", "cls_head.fc_cls")]
)
def test_converted_weights_reproduce_the_reference_logits(tmp_path, shards, name, head):
    torch.manual_seed(0)
    reference, clips = ReferenceNetwork(name == "stgcnpp", head), torch.randn(2, 2, 12, 25, 3)
    clips[1, 1] = 0
    expected = reference(clips)
    path = tmp_path / "external.pth"
    torch.save({"state_dict": reference.state, "meta": {"log": np.arange(3)}}, path)

    backbone, state = convert_external_checkpoint(path)
    model = build_backbone(
        backbone, layout="kinect25", in_channels=3, classes=60, count_absent=True
    )
    model.load_state_dict(state)
    assert backbone == name
    assert torch.allclose(model.eval()(clips), expected, rtol=1e-3, atol=1e-3)
    assert torch.allclose(model(clips[1:, :1]), expected[1:], rtol=1e-3, atol=1e-3)

    options = ["--data", shards, "--out", tmp_path / "run", "--init", path]
    assert "from --init, with new weights" in run_jolo("train", *options, "--epochs", 0).output
    assert '"count_absent": true' in (tmp_path / "run/run.json").read_text()


def create_state(joint_count=25):
    torch.manual_seed(0)
    reference = ReferenceNetwork(True, "cls_head.fc_cls", (12, 24))
    reference(torch.randn(1, 2, 4, joint_count, 3))
    return reference.state


def import_checkpoint(directory, state, layout, dimensions):
    """Return the stream, its network in evaluation mode, and the status."""
    torch.save(state, directory / "external.pth")
    pretrained = load_pretrained_weights(directory / "external.pth")
    settings, classes = FeatureConfig("custom", layout, dimensions), tuple(map(str, range(60)))
    recipe = pretrained.adapt_recipe(Recipe())
    config = ModelConfig(settings, classes, pretrained.backbone, recipe, pretrained.person_count)
    stream = Stream("joint", config)
    network = stream.build_network()
    return stream, network.eval(), pretrained.load_into(network, "joint", config)


@pytest.mark.parametrize(
    ("widths", "layout", "dimensions", "shape"),
    [
        ((12,) * 5 + (24,), HAND, 2, (1, 10, 21, 2)),
        ((12,) * 11 + (18,), LAYOUTS["coco17"], 2, (2, 100, 17, 3)),
        ((12, 24), LAYOUTS["kinect25"], 3, (3, 100, 25, 3)),
    ],
    ids=["gesture model", "twelve blocks", "input norm for three persons"],
)
def test_the_checkpoint_determines_the_architecture(tmp_path, widths, layout, dimensions, shape):
    torch.manual_seed(0)
    reference = ReferenceNetwork(True, "cls_head.fc_cls", widths, norm_per_person=shape[0] == 3)
    clips = torch.randn(1, *shape[:3], 3)
    expected = reference(clips[..., : shape[3]])
    stream, network, status = import_checkpoint(tmp_path, reference.state, layout, dimensions)
    assert status == "from --init" and stream.input_shape == clips.shape[1:]
    assert torch.allclose(network(clips), expected, rtol=1e-3, atol=1e-3)


def test_a_run_stores_the_checkpoints_blocks_for_reloading_and_fine_tuning(tmp_path, shards):
    torch.save(create_state(), tmp_path / "external.pth")
    for source, output in (("external.pth", "first"), ("first", "second")):
        options = ["--init", tmp_path / source, "--out", tmp_path / output, "--epochs", 0]
        run_jolo("train", "--data", shards, *options)
        run = Run.open(tmp_path / output)
        assert run.model_config.recipe.blocks == ((12, 1), (24, 2))
        assert run.model_config.recipe.skeleton.sampling == "pyskl"
        assert len(run.load_network("joint").body.blocks) == 2


@pytest.mark.parametrize(
    ("parents", "noise", "has_scores", "dataset", "difference"),
    [
        (LAYOUTS["kinect25"].parents, 0, False, ("kinect25", 3), ""),
        (LAYOUTS["kinect25"].parents, 1, False, ("body25", 3), "3D kinect25, not 3D body25"),
        (LAYOUTS["body25"].parents, 1, True, ("body25", 2), ""),
        (LAYOUTS["body25"].parents, 1, True, ("kinect25", 2), "2D body25, not 2D kinect25"),
        (LAYOUTS["body25"].parents, 1, True, ("body25", 3), "2D body25, not 3D body25"),
        (range(25), 1, False, ("kinect25", 3), ""),  # training has erased the bones
        (range(25), 1, False, ("body25", 3), "3D kinect25, not 3D body25"),
        (range(25), 1, True, ("kinect25", 2), "unknown layout"),
        ((0, *range(24)), 0, False, ("kinect25", 3), "unknown layout"),
    ],
)
def test_graph_and_input_norm_are_new_for_other_joints(
    tmp_path, parents, noise, has_scores, dataset, difference
):
    state = create_state()
    for block in range(2):
        state[f"backbone.gcn.{block}.gcn.A"] *= noise
        state[f"backbone.gcn.{block}.gcn.A"][1, list(parents), list(range(25))] += 1
    if has_scores:
        state["backbone.data_bn.running_mean"][2::3] = 0.45
    _, network, status = import_checkpoint(tmp_path, state, LAYOUTS[dataset[0]], dataset[1])
    assert difference in status and ("blocks, input_norm" in status) == bool(difference)
    block, input_norm = network.body.blocks[0], network.body.input_norm
    assert torch.equal(block.spatial.graph, state["backbone.gcn.0.gcn.A"]) != bool(difference)
    assert torch.equal(input_norm.bias, state["backbone.data_bn.bias"]) != bool(difference)
    assert torch.equal(block.spatial.mix.norm.bias, state["backbone.gcn.0.gcn.bn.bias"])


def test_a_legacy_checkpoint_is_named_as_such(tmp_path):
    torch.save(create_state(), tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(JoloError, match=r"old\.pth: a legacy non-zip checkpoint"):
        load_pretrained_weights(tmp_path / "old.pth")


@pytest.mark.parametrize(
    ("removed", "option"),
    [("gcn.down", "gcn_with_res"), ("data_bn", "data_bn_type"), ("branches.4", "tcn_ms_cfg")],
)
def test_a_variant_with_other_layers_is_refused(tmp_path, removed, option):
    state = {key: tensor for key, tensor in create_state().items() if removed not in key}
    with pytest.raises(JoloError, match=f"external.pth: has unsupported values of {option};"):
        import_checkpoint(tmp_path, state, LAYOUTS["kinect25"], 3)
