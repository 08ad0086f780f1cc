"""Layers shared by the backbones. Activations are (batch, frames, joints, channels)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.backbones import spectral
from models.backbones.graph import SUBSET_COUNT
from pipeline.errors import JoloError


def apply_channels_last(layer: nn.Module, x: Tensor) -> Tensor:
    """Apply an NCHW layer to an NHWC tensor. The permutations do not copy."""
    return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _convolve_dilated(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """Apply a dilated, centered `conv` as an undilated one, by space-to-batch over the joint axis.

    In bfloat16, oneDNN computes incorrect weight gradients for some dilated convolutions.
    """
    dilation, stride = conv.dilation[0], conv.stride[0]
    if dilation % stride == 0:
        x, dilation, stride = x[:, ::stride], dilation // stride, 1
    batch_size, frame_count, joint_count, channel_count = x.shape
    if padding := -frame_count % dilation:
        x = functional.pad(x, (0, 0, 0, 0, 0, padding))
    x = x.reshape(batch_size, -1, dilation * joint_count, channel_count).permute(0, 3, 1, 2)
    y = functional.conv2d(x, conv.weight, conv.bias, padding=(conv.kernel_size[0] // 2, 0))
    y = y.permute(0, 2, 3, 1).reshape(batch_size, -1, joint_count, conv.out_channels)
    return y[:, :frame_count:stride] if padding or stride > 1 else y


class TemporalConv(nn.Module):
    """A convolution over frames, with batch norm unless `norm` is False."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel: int = 1,
        stride: int = 1,
        dilation: int = 1,
        norm: bool = True,
    ) -> None:
        super().__init__()
        padding = dilation * (kernel - 1) // 2
        self.conv = nn.Conv2d(
            in_channels, out_channels, (kernel, 1), (stride, 1), (padding, 0), (dilation, 1)
        )
        self.norm: nn.Module = nn.BatchNorm2d(out_channels) if norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.conv.dilation[0] > 1 and x.is_cpu:
            return apply_channels_last(self.norm, _convolve_dilated(self.conv, x))
        is_eligible = self.training or spectral.suits_inference(x)
        if is_eligible and x.is_cpu and spectral.should_use_dft(self.conv, x.shape[1]):
            return apply_channels_last(self.norm, spectral.convolve_frames(self.conv, x))
        return apply_channels_last(self.norm, apply_channels_last(self.conv, x))

    def fold_batch_norm(self) -> None:
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv, self.norm = nn.utils.fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


def build_shortcut(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    if (in_channels, stride) == (out_channels, 1):
        return nn.Identity()
    return TemporalConv(in_channels, out_channels, stride=stride)


def aggregate_joints(x: Tensor, graph: Tensor) -> Tensor:
    """Aggregate each joint's neighbors for all subsets in one matrix product.

    `graph` is (subsets, source, target) or (batch, subsets, source, target). The result is
    (batch, frames, joints, subsets * channels).
    """
    batch_size, frame_count, joint_count, channel_count = x.shape
    matrix = graph.movedim(-1, -3).reshape(-1, 1, joint_count * SUBSET_COUNT, joint_count)
    matrix = matrix.to(x.dtype).expand(batch_size, frame_count, -1, -1).flatten(0, 1)
    y = torch.bmm(matrix, x.reshape(-1, joint_count, channel_count))
    return y.view(batch_size, frame_count, joint_count, SUBSET_COUNT * channel_count)


class GraphConv(nn.Module):
    """ST-GCN's graph convolution and batch norm, with one adjacency for the whole batch.

    The published layer convolves and then aggregates. Aggregating first is equivalent, with each
    subset's bias weighted by the joint's in-degree, and is cheaper when the layer widens.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(SUBSET_COUNT * in_channels, out_channels, 1, bias=False)
        self.bias = nn.Parameter(torch.zeros(SUBSET_COUNT, out_channels))
        self.norm: nn.Module = nn.BatchNorm2d(out_channels)
        nn.init.uniform_(self.conv.weight, -(in_channels**-0.5), in_channels**-0.5)

    def forward(self, x: Tensor, graph: Tensor) -> Tensor:
        y = self.conv(aggregate_joints(x, graph).permute(0, 3, 1, 2))
        y += (graph.sum(dim=1).T @ self.bias).T[:, None].to(y.dtype)
        return self.norm(y).permute(0, 2, 3, 1)

    def fold_batch_norm(self) -> None:
        if isinstance(norm := self.norm, nn.BatchNorm2d):
            assert norm.running_var is not None
            self.bias.data *= norm.weight / (norm.running_var + norm.eps).sqrt()
            self.conv, self.norm = nn.utils.fuse_conv_bn_eval(self.conv, norm), nn.Identity()


class MultiBranchTemporalConv(nn.Module):
    """Parallel branches over frames: dilated convolutions, a max pool and a 1x1 convolution."""

    def __init__(self, width: int, stride: int, *, kernel: int, dilations: Sequence[int]) -> None:
        super().__init__()
        branch_width = width // (len(dilations) + 2)
        if not branch_width:
            raise JoloError(
                f"recipe: blocks: width is {width}; expected at least {len(dilations) + 2}, "
                "one channel per temporal branch. Increase it"
            )
        self.widths = [width - branch_width * (len(dilations) + 1)]
        self.widths += [branch_width] * len(dilations)
        self.entry = TemporalConv(width, sum(self.widths))  # the branches' 1x1 convolutions, fused
        self.dilated = nn.ModuleList(
            TemporalConv(size, size, kernel=kernel, stride=stride, dilation=dilation, norm=False)
            for size, dilation in zip(self.widths, dilations, strict=False)
        )
        self.pool = nn.MaxPool2d((3, 1), (stride, 1), (1, 0))
        self.bare = TemporalConv(width, branch_width, stride=stride, norm=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        *chunks, pool_input = self.entry(x).relu().split(self.widths, dim=-1)
        branches = [conv(chunk) for conv, chunk in zip(self.dilated, chunks, strict=True)]
        branches += [apply_channels_last(self.pool, pool_input), self.bare(x)]
        return apply_channels_last(self.norm, torch.cat(branches, dim=-1))


def fold_batch_norms(network: nn.Module) -> None:
    """Fold batch norms into the preceding convolutions, in place. For inference only."""
    network.eval()
    for module in list(network.modules()):
        if isinstance(module, TemporalConv | GraphConv):
            module.fold_batch_norm()
