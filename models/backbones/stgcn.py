"""ST-GCN (Yan, Xiong and Lin 2018)."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from models.backbones.graph import build_stgcn_adjacency
from models.backbones.layers import GraphConv, TemporalConv
from models.backbones.network import GraphNetwork
from models.backbones.registry import BackboneConfig, PublishedRecipe, register_backbone
from models.recipes import KINETICS_SKELETON, PADDED_SKELETON, PUBLISHED_SGD

_PAPER_RECIPE = PublishedRecipe(
    replace(PUBLISHED_SGD, epochs=80, batch_size=64, steps=(10, 50)),
    replace(PADDED_SKELETON, normalisation="raw"),
    dropout=0.5,
)
_KINETICS_RECIPE = PublishedRecipe(
    replace(PUBLISHED_SGD, epochs=50, batch_size=256, steps=(20, 30, 40, 50)),
    replace(KINETICS_SKELETON, normalisation="raw"),
)


class WeightedGraphConv(nn.Module):
    """Adjacency is the skeleton graph with a learned importance weight per edge."""

    graph: Tensor

    def __init__(self, in_channels: int, out_channels: int, graph: Tensor) -> None:
        super().__init__()
        self.register_buffer("graph", graph.clone())
        self.importance = nn.Parameter(torch.ones_like(graph))
        self.mix = GraphConv(in_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(x, self.graph * self.importance)


@register_backbone("stgcn", _PAPER_RECIPE, _KINETICS_RECIPE)
def build_stgcn(config: BackboneConfig) -> GraphNetwork:
    graph = build_stgcn_adjacency(config.layout)
    network = GraphNetwork(
        config,
        spatial=partial(WeightedGraphConv, graph=graph),
        temporal=lambda width, stride: TemporalConv(width, width, kernel=9, stride=stride),
        norm_per_person=False,
    )
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.normal_(module.weight, std=0.02)
    return network
