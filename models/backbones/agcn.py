"""One stream of 2s-AGCN (Shi, Zhang, Cheng and Lu 2019)."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from models.backbones.graph import SUBSET_COUNT, build_agcn_adjacency
from models.backbones.layers import (
    TemporalConv,
    aggregate_joints,
    apply_channels_last,
    build_shortcut,
)
from models.backbones.network import GraphNetwork, init_agcn_weights
from models.backbones.registry import BackboneConfig, PublishedRecipe, register_backbone
from models.recipes import KINETICS_SKELETON, PADDED_SKELETON, PUBLISHED_SGD

_PAPER_RECIPE = PublishedRecipe(
    replace(PUBLISHED_SGD, epochs=50, batch_size=64, steps=(30, 40)),
    replace(PADDED_SKELETON, normalisation="agcn", sampling="loop"),
)
_KINETICS_RECIPE = PublishedRecipe(
    replace(PUBLISHED_SGD, epochs=65, batch_size=128, steps=(45, 55)),
    replace(KINETICS_SKELETON, normalisation="agcn"),
)


class AdaptiveGraphConv(nn.Module):
    """Adjacency is the skeleton graph plus a learned offset plus per-person joint similarity."""

    graph: Tensor

    def __init__(self, in_channels: int, out_channels: int, graph: Tensor) -> None:
        super().__init__()
        self.register_buffer("graph", graph.clone())
        self.offset = nn.Parameter(torch.full_like(graph, 1e-6))
        self.embed = nn.Conv2d(in_channels, 2 * SUBSET_COUNT * (out_channels // 4), 1)
        self.conv = nn.Conv2d(SUBSET_COUNT * in_channels, out_channels, 1, bias=False)
        self.bias = nn.Parameter(torch.zeros(SUBSET_COUNT, out_channels))  # published: per subset
        self.norm = nn.BatchNorm2d(out_channels)
        self.skip = build_shortcut(in_channels, out_channels)
        nn.init.normal_(self.embed.weight, std=(8 / out_channels) ** 0.5)
        nn.init.normal_(self.conv.weight, std=(2 / self.conv.weight.numel()) ** 0.5)
        nn.init.constant_(self.norm.weight, 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        embedded = apply_channels_last(self.embed, x).reshape(*x.shape[:3], 2, SUBSET_COUNT, -1)
        sources, targets = embedded.permute(3, 0, 4, 2, 1, 5).flatten(4).unbind()
        similarity = sources @ targets.transpose(2, 3) / sources.shape[3]
        aggregated = aggregate_joints(x, self.graph + self.offset + similarity.softmax(dim=2))
        y = torch.conv2d(aggregated.permute(0, 3, 1, 2), self.conv.weight, self.bias.sum(dim=0))
        return self.norm(y).permute(0, 2, 3, 1) + self.skip(x)


@register_backbone("agcn", _PAPER_RECIPE, _KINETICS_RECIPE)
def build_agcn(config: BackboneConfig) -> GraphNetwork:
    graph = build_agcn_adjacency(config.layout)
    network = GraphNetwork(
        config,
        spatial=partial(AdaptiveGraphConv, graph=graph),
        temporal=lambda width, stride: TemporalConv(width, width, kernel=9, stride=stride),
        norm_per_person=True,
    )
    return init_agcn_weights(network)
