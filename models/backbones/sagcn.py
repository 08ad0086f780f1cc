"""A small self-attention graph network for few 3D clips, after InfoGCN's encoder (Chi et al. 2022).

It has that encoder's joint embeddings and attention over joints. To be cheap on a CPU, it embeds
frames in pairs, attends once per clip, and has one short temporal convolution per block.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.backbones.network import average_persons
from models.backbones.registry import Backbone, BackboneConfig, register_backbone
from models.backbones.tcn import TemporalConvNetwork, compute_velocities
from models.persons import find_present_persons

_BLOCKS = ((48, 1), (96, 2), (192, 2))
_HEAD_COUNT, _KEY_WIDTH = 2, 8


class _ChannelNorm(nn.BatchNorm1d):
    """Batch norm over the last `num_features` values."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, self.num_features)).view(x.shape)


def _group_frames(x: Tensor, size: int) -> Tensor:
    """Return (batch, groups, size, joints, channels). The last frame fills the last group."""
    if padding := -x.shape[1] % size:
        x = torch.cat([x, *[x[:, -1:]] * padding], dim=1)
    return x.unflatten(1, (-1, size))


class _AttentionGraphBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int, graph: Tensor) -> None:
        super().__init__()
        self._stride, self.graph = stride, nn.Parameter(graph.clone())
        self.query_key = nn.Linear(in_channels, 2 * _HEAD_COUNT * _KEY_WIDTH)
        self.spatial = nn.Linear((1 + _HEAD_COUNT) * in_channels, width, bias=False)
        self.temporal = nn.Linear(3 * width, width, bias=False)
        self.spatial_norm, self.temporal_norm = _ChannelNorm(width), _ChannelNorm(width)
        self.skip = nn.Identity() if in_channels == width else nn.Linear(in_channels, width)
        nn.init.constant_(self.temporal_norm.weight, 0.3)

    def forward(self, x: Tensor) -> Tensor:
        projections = self.query_key(x.mean(dim=1)).unflatten(2, (2, _HEAD_COUNT, _KEY_WIDTH))
        queries, keys = projections.permute(2, 3, 0, 1, 4).unbind()
        graphs = self.graph[:, None] + (queries @ keys.mT / _KEY_WIDTH**0.5).softmax(dim=-1)
        neighbors = [graph[:, None] @ x for graph in graphs.unbind()]
        y = self.spatial_norm(self.spatial(torch.cat([x, *neighbors], dim=-1))).relu()
        padded, frame_count = functional.pad(y, (0, 0, 0, 0, 1, 1)), x.shape[1]
        taps = [padded[:, tap : tap + frame_count : self._stride] for tap in range(3)]
        y = self.temporal_norm(self.temporal(torch.cat(taps, dim=-1)))
        shortcut = x if self._stride == 1 else _group_frames(x, self._stride).mean(dim=2)
        return (y + self.skip(shortcut)).relu()


class SelfAttentionGraphNetwork(Backbone):
    parents: Tensor

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        joint_count, channel_count = len(config.layout.joints), 3 * config.in_channels
        blocks = config.blocks or _BLOCKS
        self.register_buffer("parents", torch.tensor(config.layout.parents), persistent=False)
        inward = torch.eye(joint_count)[self.parents]
        graph = torch.stack([inward, functional.normalize(inward.T, p=1)])  # (heads, to, from)
        width = blocks[0][0]
        self.input_norm = _ChannelNorm(joint_count * channel_count)
        self.embedding = nn.Linear(2 * channel_count, width)
        self.graph_positions = nn.Parameter(0.3 * torch.randn(joint_count, width))
        self.blocks = nn.Sequential()
        for block_width, stride in blocks:
            self.blocks.append(_AttentionGraphBlock(width, block_width, stride, graph))
            width = block_width
        self.dropout, self.head = nn.Dropout(config.dropout), nn.Linear(width, config.class_count)

    def forward(self, x: Tensor) -> Tensor:
        mask, capacity = find_present_persons(x), self.person_capacity if self.training else None
        return self.head(self.dropout(average_persons(self._embed_persons, x, mask, capacity)))

    def _embed_persons(self, x: Tensor) -> Tensor:
        is_visible = (x != 0).any(dim=-1, keepdim=True)
        bones = (x - x[:, :, self.parents]) * (is_visible & is_visible[:, :, self.parents])
        x = torch.cat([x, bones, compute_velocities(x)], dim=-1)
        x = self.embedding(_group_frames(self.input_norm(x), 2).transpose(2, 3).flatten(3))
        return self.blocks((x + self.graph_positions.to(x.dtype)).relu()).mean(dim=(1, 2))

    def init_weights(self, *, has_pose_scores: bool) -> None:
        nn.init.normal_(self.head.weight, std=0.3)
        if has_pose_scores:  # their gain starts at zero
            self.input_norm.weight.data.view(-1, 3)[:, 2] = 0


@register_backbone("sagcn")
def build_sagcn(config: BackboneConfig) -> Backbone:
    """On patches, `tcn` is both more accurate and faster."""
    is_skeleton = config.in_channels <= 3
    return SelfAttentionGraphNetwork(config) if is_skeleton else TemporalConvNetwork(config)
