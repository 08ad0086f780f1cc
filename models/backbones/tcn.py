"""A small temporal convolutional network over all joints at once, for few and noisy clips."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.backbones.network import average_persons
from models.backbones.registry import Backbone, BackboneConfig, register_backbone
from models.persons import find_present_persons

_WIDTH, _PATCH_EMBEDDING_WIDTH = 128, 32
_DILATIONS = (1, 2)
_DROPOUT, _JOINT_DROPOUT = 0.2, 0.1
_VELOCITY_GAIN = 20  # normalized velocities above 1 / this are compressed, as estimator errors


def _build_layer(in_channels: int, kernel: int, dilation: int) -> nn.Module:
    conv = nn.Conv1d(
        in_channels, _WIDTH, kernel, padding=dilation * (kernel // 2), dilation=dilation, bias=False
    )
    return nn.Sequential(conv, nn.BatchNorm1d(_WIDTH), nn.ReLU(), nn.Dropout(_DROPOUT))


def compute_velocities(x: Tensor) -> Tensor:
    """`x` is (batch, frames, joints, channels). A missing joint and the last frame give zero."""
    is_visible = (x != 0).any(dim=-1, keepdim=True)
    velocities = (x[:, 1:] - x[:, :-1]) * (is_visible[:, 1:] & is_visible[:, :-1])
    return functional.pad(torch.asinh(_VELOCITY_GAIN * velocities), (0, 0, 0, 0, 0, 1))


class _SkeletonEmbedding(nn.Module):
    """Appends each joint's velocity, and standardizes every channel of every joint."""

    def __init__(self, joint_count: int, in_channels: int) -> None:
        super().__init__()
        self.input_norm = nn.BatchNorm1d(joint_count * 2 * in_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([x, compute_velocities(x)], dim=-1)
        return self.input_norm(x.flatten(0, 1).flatten(1)).view_as(x)


@register_backbone("tcn")
class TemporalConvNetwork(Backbone):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        joint_count, channel_count = len(config.layout.joints), config.in_channels
        self.embedding: nn.Module
        if channel_count <= 3:
            self.embedding, width = (
                _SkeletonEmbedding(joint_count, channel_count),
                2 * channel_count,
            )
        else:
            width = _PATCH_EMBEDDING_WIDTH
            self.embedding = nn.Sequential(nn.Linear(channel_count, width), nn.ReLU())
        self.joint_mix = _build_layer(joint_count * width, kernel=1, dilation=1)
        self.blocks = nn.ModuleList(_build_layer(_WIDTH, 3, dilation) for dilation in _DILATIONS)
        self.head = nn.Linear(2 * _WIDTH, config.class_count)

    def forward(self, x: Tensor) -> Tensor:
        mask, capacity = find_present_persons(x), self.person_capacity if self.training else None
        return self.head(average_persons(self._embed_persons, x, mask, capacity))

    def _embed_persons(self, x: Tensor) -> Tensor:
        x = self.embedding(x)
        x = x * functional.dropout(torch.ones_like(x[:, :1, :, :1]), _JOINT_DROPOUT, self.training)
        x = self.joint_mix(x.flatten(2).transpose(1, 2))
        for block in self.blocks:
            x = x + block(x)
        return torch.cat([x.mean(dim=2), x.amax(dim=2)], dim=1)
