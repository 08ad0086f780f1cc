"""CTR-GCN (Chen, Zhang, Yuan, Li, Deng and Hu 2021)."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from models.backbones.graph import SUBSET_COUNT, build_agcn_adjacency
from models.backbones.layers import MultiBranchTemporalConv, TemporalConv, build_shortcut
from models.backbones.network import GraphNetwork, init_agcn_weights
from models.backbones.registry import BackboneConfig, PublishedRecipe, register_backbone
from models.recipes import PUBLISHED_SGD, SkeletonInputConfig

_PAPER_RECIPE = PublishedRecipe(
    replace(
        PUBLISHED_SGD, epochs=65, batch_size=64, weight_decay=4e-4, warmup=5 / 65, steps=(35, 55)
    ),
    SkeletonInputConfig(frames=64, crop=0.5, normalisation="pyskl", scale=0),
)


class ChannelRefinedGraphConv(nn.Module):
    """A learned adjacency, refined per person and channel from pairwise joint differences."""

    def __init__(self, in_channels: int, out_channels: int, graph: Tensor) -> None:
        super().__init__()
        relation_count = max(in_channels // 8, 8)
        self.graph = nn.Parameter(graph.clone())  # CTR-GCN indexes it as (target, source)
        self.strength = nn.Parameter(torch.zeros(1))
        self.relate = nn.Linear(in_channels, 2 * SUBSET_COUNT * relation_count)
        self.lift = nn.Parameter(
            torch.randn(SUBSET_COUNT, relation_count, out_channels) * (2 / out_channels) ** 0.5
        )
        self.lift_bias = nn.Parameter(torch.zeros(SUBSET_COUNT, out_channels))
        self.features = TemporalConv(in_channels, SUBSET_COUNT * out_channels, norm=False)
        self.norm = nn.BatchNorm2d(out_channels)
        self.skip = build_shortcut(in_channels, out_channels)
        nn.init.normal_(self.relate.weight, std=(2 / relation_count) ** 0.5)
        nn.init.constant_(self.norm.weight, 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        # b batch, t frames, u target joints, v source joints, k subsets, r relations, c channels.
        # The mean over frames commutes with the published convolution, so it is computed first.
        targets, sources = self.relate(x.mean(dim=1)).unflatten(2, (2, SUBSET_COUNT, -1)).unbind(2)
        differences = torch.tanh(targets[:, :, None] - sources[:, None])
        dynamic = torch.einsum("buvkr,krc->bckvu", differences, self.strength * self.lift)
        static = (self.strength * self.lift_bias).T[..., None, None] + self.graph.transpose(1, 2)
        features = self.features(x).unflatten(3, (SUBSET_COUNT, -1))
        y = torch.einsum("btvkc,bckvu->bctu", features, dynamic + static.to(dynamic.dtype))
        y = self.norm(y.contiguous(memory_format=torch.channels_last))
        return y.permute(0, 2, 3, 1) + self.skip(x)


@register_backbone("ctrgcn", _PAPER_RECIPE)
def build_ctrgcn(config: BackboneConfig) -> GraphNetwork:
    graph = build_agcn_adjacency(config.layout)
    network = GraphNetwork(
        config,
        spatial=partial(ChannelRefinedGraphConv, graph=graph),
        temporal=partial(MultiBranchTemporalConv, kernel=5, dilations=(1, 2)),
        norm_per_person=True,
    )
    return init_agcn_weights(network)
