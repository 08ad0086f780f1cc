"""ST-GCN++ (Duan, Wang, Chen and Lin 2022)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from models.backbones.graph import build_agcn_adjacency
from models.backbones.layers import GraphConv, MultiBranchTemporalConv, TemporalConv, build_shortcut
from models.backbones.network import PUBLISHED_WIDTHS, GraphNetwork
from models.backbones.registry import BackboneConfig, PublishedRecipe, register_backbone
from models.recipes import PUBLISHED_SGD, SkeletonInputConfig

_PAPER_RECIPE = PublishedRecipe(
    replace(PUBLISHED_SGD, epochs=80, batch_size=128, weight_decay=5e-4),
    SkeletonInputConfig(frames=100, crop=0, normalisation="pyskl", rotation=0, scale=0),
)


class LearnableGraphConv(nn.Module):
    """Adjacency is a dense parameter, initialized to the skeleton graph."""

    def __init__(self, in_channels: int, out_channels: int, graph: Tensor) -> None:
        super().__init__()
        self.graph = nn.Parameter(graph.clone())
        self.mix = GraphConv(in_channels, out_channels)
        self.skip = build_shortcut(in_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(x, self.graph) + self.skip(x)


class MultiScaleTemporalConv(nn.Module):
    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.branches = MultiBranchTemporalConv(width, stride, kernel=3, dilations=(1, 2, 3, 4))
        self.merge = TemporalConv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(self.branches(x).relu())


@register_backbone("stgcnpp", _PAPER_RECIPE)
def build_stgcnpp(config: BackboneConfig, widths: Sequence[int] = PUBLISHED_WIDTHS) -> GraphNetwork:
    graph = build_agcn_adjacency(config.layout)
    return GraphNetwork(
        config,
        spatial=partial(LearnableGraphConv, graph=graph),
        temporal=MultiScaleTemporalConv,
        norm_per_person=False,
        widths=widths,
    )


@register_backbone("stgcnpp-small", _PAPER_RECIPE)
def build_stgcnpp_small(config: BackboneConfig) -> GraphNetwork:
    """For small datasets, whose short inputs fit the receptive field of 3 or 4 blocks."""
    narrow, wide = (48, 48, 96, 192), (96, 192, 192)  # narrow would bottleneck patch channels
    return build_stgcnpp(config, narrow if config.in_channels <= narrow[0] else wide)
