"""The input norm, block stack and classification head shared by the graph backbones."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.backbones.layers import TemporalConv, build_shortcut
from models.backbones.registry import Backbone, BackboneConfig
from models.persons import find_present_persons

PUBLISHED_WIDTHS = (64, 64, 64, 64, 128, 128, 128, 256, 256, 256)


def average_persons(
    embed: Callable[[Tensor], Tensor], x: Tensor, mask: Tensor, capacity: int | None
) -> Tensor:
    """Embed the persons in `mask`, and return their (clips, features) means.

    With a `capacity`, exactly that many are embedded: the present ones, then repeats of them, so
    that batch statistics never include an absent person. A clip with no person is embedded as is.
    """
    clip_count, person_count = mask.shape
    if person_count == 1:
        return embed(x[:, 0]).to(x.dtype)
    is_empty, persons = ~mask.any(dim=1, keepdim=True), x.flatten(0, 1)
    if capacity:
        mask = mask | (is_empty & (torch.arange(person_count, device=x.device) == 0))
        slots, present_count = torch.arange(capacity, device=x.device), mask.sum()
        indices = (~mask).flatten().int().argsort(stable=True)[slots % present_count]
        clips = torch.arange(clip_count, device=x.device)[:, None]
        weights = ((indices // person_count == clips) & (slots < present_count)).to(x.dtype)
        features = embed(persons[indices]).to(x.dtype)
        return (weights / weights.sum(dim=1, keepdim=True)) @ features
    mask = mask | is_empty
    # Export requires static shapes, so it computes absent persons and then masks them.
    selection = slice(None) if torch.compiler.is_exporting() else mask.flatten().nonzero()[:, 0]
    features = embed(persons[selection]).to(x.dtype)
    pooled = features.new_zeros(mask.numel(), features.shape[1])
    pooled[selection] = features
    weights = mask / mask.sum(dim=1, keepdim=True)
    return (pooled.view(*mask.shape, -1) * weights[..., None]).sum(dim=1)


class GraphBlock(nn.Module):
    def __init__(
        self, *, spatial: nn.Module, temporal: nn.Module, skip: nn.Module | None, dropout: float
    ) -> None:
        super().__init__()
        self.spatial, self.temporal, self.skip = spatial, temporal, skip
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        # Not in place: on a permuted view, that would add three copies to the backward pass.
        y = self.dropout(self.temporal(self.spatial(x).relu()))
        return (y if self.skip is None else y + self.skip(x)).relu_()


class GraphNetwork(Backbone):
    """Input batch norm, blocks of graph and temporal convolution, pooling and a linear head."""

    def __init__(
        self,
        config: BackboneConfig,
        *,
        spatial: Callable[[int, int], nn.Module],  # takes in_channels, out_channels
        temporal: Callable[[int, int], nn.Module],  # takes width, stride
        norm_per_person: bool,
        widths: Sequence[int] = PUBLISHED_WIDTHS,  # a block that widens has temporal stride 2
    ) -> None:
        super().__init__()
        self.config, self.norm_per_person = config, norm_per_person or config.norm_per_person
        person_count = config.person_count if self.norm_per_person else 1
        joint_count = len(config.layout.joints)
        self.input_norm = nn.BatchNorm1d(person_count * joint_count * config.in_channels)
        self.blocks = nn.Sequential()
        strides = [1, *(1 if first == second else 2 for first, second in pairwise(widths))]
        in_channels = config.in_channels
        for width, stride in config.blocks or zip(widths, strides, strict=True):
            is_first = not self.blocks
            self.blocks.append(
                GraphBlock(
                    spatial=spatial(in_channels, width),
                    temporal=temporal(width, stride),
                    skip=None if is_first else build_shortcut(in_channels, width, stride),
                    dropout=0 if is_first else config.dropout,
                )
            )
            in_channels = width
        self.head = nn.Linear(in_channels, config.class_count)
        nn.init.normal_(self.head.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        x = self._validate_and_pad(x)
        clip_count, person_count, frame_count = x.shape[:3]
        mask = find_present_persons(x) | self.config.count_absent
        if self.norm_per_person:
            rows = self.input_norm(x.transpose(1, 2).reshape(clip_count * frame_count, -1))
            x = rows.view(clip_count, frame_count, person_count, *x.shape[3:]).transpose(1, 2)
        capacity = self.person_capacity if self.training else None
        if capacity and self.config.count_absent:
            capacity = clip_count * person_count
        return self.head(average_persons(self._embed_persons, x, mask, capacity))

    def _embed_persons(self, x: Tensor) -> Tensor:
        if not self.norm_per_person:
            x = self.input_norm(x.reshape(-1, x.shape[2] * x.shape[3])).view_as(x)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return self.blocks(x).mean(dim=(1, 2))

    def init_weights(self, *, has_pose_scores: bool) -> None:
        """Scale residual branches down, and the head up so that the blocks get large gradients."""
        nn.init.normal_(self.head.weight, std=0.3)
        for block in self.blocks[1:]:
            assert isinstance(block, GraphBlock)
            norms = [m for m in block.temporal.modules() if isinstance(m, nn.BatchNorm2d)]
            nn.init.constant_(norms[-1].weight, 0.1)
        if has_pose_scores:  # the score channel starts with zero gain, which training may increase
            self.input_norm.weight.data.view(-1, 3)[:, 2] = 0

    def _validate_and_pad(self, x: Tensor) -> Tensor:
        config = self.config
        joint_count = len(config.layout.joints)
        if x.ndim != 5 or x.shape[3:] != (joint_count, config.in_channels):
            expected = f"(clips, persons, frames, {joint_count}, {config.in_channels})"
            raise ValueError(f"expected input shape {expected}, got {tuple(x.shape)}")
        absent_count = config.person_count - x.shape[1]
        if self.norm_per_person and absent_count < 0:
            raise ValueError(f"expected up to {config.person_count} persons, got {x.shape[1]}")
        if absent_count > 0 and (self.norm_per_person or config.count_absent):
            return functional.pad(x, (0, 0, 0, 0, 0, 0, 0, absent_count))
        return x


def init_agcn_weights(network: GraphNetwork) -> GraphNetwork:
    """Apply 2s-AGCN's published initialization, which CTR-GCN also uses."""
    for module in network.modules():
        if isinstance(module, TemporalConv):
            nn.init.kaiming_normal_(module.conv.weight, mode="fan_out")
            assert module.conv.bias is not None
            nn.init.zeros_(module.conv.bias)
    nn.init.normal_(network.head.weight, std=(2 / network.config.class_count) ** 0.5)
    return network
