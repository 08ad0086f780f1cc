"""Adjacency tensors of shape (subsets, source joint, target joint)."""

import torch
from torch import Tensor

from pipeline.poses.layouts import Layout

SUBSET_COUNT = 3


def _build_parent_child_matrix(layout: Layout) -> Tensor:
    edges = torch.zeros(len(layout.joints), len(layout.joints))
    for joint, parent in layout.bones:
        edges[parent, joint] = 1
    return edges


def build_stgcn_adjacency(layout: Layout) -> Tensor:
    """Return ST-GCN's spatial partition as in its released code, which its weights depend on.

    Unlike the paper, it normalizes by the target's degree only, and assigns the same distance to
    every joint more than one bone from the center.
    """
    edges = _build_parent_child_matrix(layout)
    identity, neighbors = torch.eye(len(edges)), edges + edges.T
    distance = 2 - neighbors[layout.center] - 2 * identity[layout.center]
    outward = distance[:, None] < distance[None, :]
    subsets = torch.stack([identity, neighbors * ~outward, neighbors * outward])
    return subsets / (identity + neighbors).sum(dim=0)


def build_agcn_adjacency(layout: Layout) -> Tensor:
    """Return three subsets: the joint itself, its parent, and the mean of its children."""
    edges = _build_parent_child_matrix(layout)
    return torch.stack([torch.eye(len(edges)), edges, edges.T / edges.T.sum(dim=0).clamp(min=1)])
