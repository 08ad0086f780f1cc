"""Conversion of pyskl and mmaction2 checkpoints of ST-GCN and ST-GCN++."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from models.backbones.graph import SUBSET_COUNT
from pipeline.errors import JoloError
from pipeline.poses.layouts import LAYOUTS, Layout

_LEGACY_MAGIC_NUMBER = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
# MediaPipe's hand: the wrist, then four joints per finger.
_HAND = Layout(
    "hand21", tuple(map(str, range(21))), tuple(i - 1 if i and i % 4 != 1 else 0 for i in range(21))
)
# The only layouts that pyskl can build, by joint count.
_PYSKL_LAYOUTS = {
    len(layout.joints): layout
    for layout in (LAYOUTS["coco17"], LAYOUTS["openpose18"], LAYOUTS["kinect25"], _HAND)
}

# External key prefix -> GraphNetwork key prefix within a block, for tensors that need no reshaping.
_BLOCK_KEY_PREFIXES = {
    "gcn.bn.": "spatial.mix.norm.",
    "gcn.down.0.": "spatial.skip.conv.",
    "gcn.down.1.": "spatial.skip.norm.",
    "gcn.A": "spatial.graph",
    "gcn.PA": "spatial.importance",
    "tcn.conv.": "temporal.conv.",
    "tcn.transform.0.": "temporal.branches.norm.",
    "tcn.transform.2.": "temporal.merge.conv.",
    "tcn.branches.5.": "temporal.branches.bare.conv.",
    "residual.conv.": "skip.conv.",
    "residual.bn.": "skip.norm.",
    **{f"tcn.branches.{i}.3.conv.": f"temporal.branches.dilated.{i}.conv." for i in range(4)},
}


class _UnpicklingStub:
    """Replaces a checkpoint's non-tensor objects, such as training logs, during unpickling."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _load_tensors(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        if _LEGACY_MAGIC_NUMBER in file.read(32):
            raise JoloError(
                f"{path}: a legacy non-zip checkpoint; expected the zip format of PyTorch 1.6 and "
                "later. If you trust the file, load it and write it again with torch.save"
            )
    try:
        unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_UnpicklingStub, name) for name in unsafe_names]):
            content = torch.load(path, map_location="cpu", weights_only=True)
        state = content.get("state_dict", content)
        return {k.removeprefix("module."): v for k, v in state.items() if isinstance(v, Tensor)}
    except Exception as error:  # a malformed pickle can raise any exception
        raise JoloError(
            f"{path}: not a checkpoint that can be loaded without executing code "
            f"({type(error).__name__})"
        ) from error


def _list_unsupported_options(source: dict[str, Tensor], multi_scale: bool) -> list[str]:
    """Name the external backbone's options whose values GraphNetwork cannot reproduce."""
    gcn, tcn = "backbone.gcn.0.gcn.", "backbone.gcn.0.tcn."
    width = len(source[gcn + "bn.weight"])
    is_unsupported = {
        "graph_cfg": len(source[gcn + "A"]) != SUBSET_COUNT,
        "data_bn_type": "backbone.data_bn.running_mean" not in source,
        "in_channels": source[gcn + "conv.weight"].shape[1] not in (2, 3),
        "gcn_conv_pos": len(source[gcn + "conv.weight"]) == width,
        "gcn_with_res": (gcn + "down.0.weight" in source) != multi_scale,
        "gcn_adaptive": multi_scale and gcn + "PA" in source,
        "tcn_ms_cfg": multi_scale
        and any(f"{tcn}branches.{i}.0.weight" not in source for i in range(5)),
        "tcn_mid_channels": multi_scale
        and len(source.get(tcn + "transform.0.weight", ())) != width,
    }
    return [option for option, value in is_unsupported.items() if value]


def convert_external_checkpoint(path: Path) -> tuple[str, dict[str, Tensor]]:
    """Return the backbone name and a state dict with GraphNetwork's keys."""
    source = _load_tensors(path)
    multi_scale = "backbone.gcn.0.tcn.branches.5.weight" in source
    layers = ["gcn.A", "gcn.conv.weight", "gcn.bn.weight"]
    for layer in layers if multi_scale else [*layers, "tcn.conv.weight"]:
        if (key := f"backbone.gcn.0.{layer}") not in source:
            raise JoloError(
                f"{path}: not an ST-GCN or ST-GCN++ from pyskl or mmaction2: key {key!r} is "
                "missing. Give --init such a checkpoint, or a run"
            )
    if options := _list_unsupported_options(source, multi_scale):
        raise JoloError(
            f"{path}: has unsupported values of {', '.join(options)}; expected those of the "
            "published ST-GCN or ST-GCN++. Give --init a checkpoint of either"
        )
    prefixes = _BLOCK_KEY_PREFIXES | {"tcn.bn.": f"temporal.{'merge.' if multi_scale else ''}norm."}
    converted: dict[str, Tensor] = {}
    for key, tensor in source.items():
        if match := re.fullmatch(r"backbone\.data_bn\.(\w+)", key):
            converted[f"input_norm.{match[1]}"] = tensor
        elif match := re.fullmatch(r"cls_head\.fc(?:_cls)?\.(\w+)", key):
            converted[f"head.{match[1]}"] = tensor
        elif match := re.fullmatch(r"backbone\.gcn\.(\d+)\.(.+)", key):
            block, layer = f"blocks.{match[1]}.", match[2]
            if layer == "gcn.conv.weight":  # move the subsets from output to input channels
                subsets = tensor.chunk(SUBSET_COUNT)
                converted[block + "spatial.mix.conv.weight"] = torch.cat(subsets, dim=1)
            elif layer == "gcn.conv.bias":
                converted[block + "spatial.mix.bias"] = tensor.view(SUBSET_COUNT, -1)
            elif entry := re.fullmatch(r"tcn\.branches\.[0-4]\.([01])\.(\w+)", layer):
                layer_type = "conv" if entry[1] == "0" else "norm"
                parts = [source[re.sub(r"branches\.\d", f"branches.{i}", key)] for i in range(5)]
                merged = torch.cat(parts) if tensor.ndim else tensor
                converted[f"{block}temporal.branches.entry.{layer_type}.{entry[2]}"] = merged
            elif prefix := next(filter(layer.startswith, prefixes), None):
                converted[block + prefixes[prefix] + layer.removeprefix(prefix)] = tensor
            else:
                raise JoloError(f"{path}: key {key!r} is not a layer of ST-GCN or ST-GCN++")
    return "stgcnpp" if multi_scale else "stgcn", converted


@dataclass(frozen=True)
class ExternalModel:
    """What the tensors of a converted checkpoint determine about its network and inputs."""

    blocks: tuple[tuple[int, int], ...]  # (width, temporal stride)
    in_channels: int
    norm_person_count: int  # 1 if the persons share the input norm's statistics
    has_scores: bool
    adjacency: Tensor  # (joints, joints) magnitudes, summed over blocks and subsets

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> "ExternalModel":
        blocks: list[tuple[int, int]] = []
        graphs = []
        while (block := f"blocks.{len(blocks)}.") + "spatial.graph" in state:
            # Strides are not stored. A block that downsamples has a convolution as its shortcut.
            stride = 2 if block + "skip.conv.weight" in state else 1
            blocks.append((len(state[block + "spatial.mix.conv.weight"]), stride))
            graphs.append(state[block + "spatial.graph"].float())
        adjacency = torch.cat(graphs).abs().sum(dim=0)
        in_channels = state["blocks.0.spatial.mix.conv.weight"].shape[1] // SUBSET_COUNT
        means = state["input_norm.running_mean"].view(-1, len(adjacency), in_channels)
        # A score's mean is positive at every joint, unlike that of a centered z in any stream.
        has_scores = in_channels == 3 and bool(((means[0, :, 2] - 0.52).abs() < 0.5).all())
        return cls(tuple(blocks), in_channels, len(means), has_scores, adjacency)

    @property
    def is_gesture_model(self) -> bool:
        return (len(self.adjacency), self.in_channels) == (len(_HAND.joints), 2)

    @property
    def dimensions(self) -> int:
        is_2d_layout = len(self.adjacency) in (17, 18)  # pyskl reads their third channel as a score
        return 2 if self.in_channels == 2 or self.has_scores or is_2d_layout else 3

    def identify_layout(self, dataset_layout: Layout) -> Layout | None:
        """Return the known layout whose bones correlate best with the adjacency, or None.

        Weight decay can erase the initial bones from a trained adjacency. The result is then
        pyskl's layout of that joint count.
        """
        joint_count = len(self.adjacency)
        rows, columns = torch.triu_indices(joint_count, joint_count, offset=1)
        weights = (self.adjacency + self.adjacency.T)[rows, columns]
        is_fixed = bool((weights == 0).any())
        weights = weights.sign() if is_fixed else weights

        def compute_correlation(layout: Layout) -> float:
            parents = torch.tensor(layout.parents)
            bones = (parents[rows] == columns) | (parents[columns] == rows)
            return float(torch.stack([weights, bones.float()]).corrcoef()[0, 1].nan_to_num())

        # The dataset's layout is first, so that it is selected among layouts with equal bones.
        known = (dataset_layout, *LAYOUTS.values(), _HAND)
        candidates = [layout for layout in known if len(layout.joints) == joint_count]
        nearest = max(candidates, key=compute_correlation, default=None)
        # 0.9 admits pyskl's Kinect graph, which attaches the hand tips to other joints.
        if nearest and compute_correlation(nearest) > (0.9 if is_fixed else 0.5):
            return nearest
        if is_fixed or (joint_count == 25 and self.has_scores):  # pyskl's Kinect has no scores
            return None
        default = _PYSKL_LAYOUTS.get(joint_count)
        return dataset_layout if default and default.parents == dataset_layout.parents else default


def add_score_channel(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a two-channel network's state with a third input channel that has no effect."""
    state = dict(state)
    keys = ["blocks.0.spatial.mix.conv.weight", "blocks.0.spatial.skip.conv.weight"]
    for key, tensor in state.items():
        if key in keys or (key.startswith("input_norm.") and tensor.ndim):
            fill = float(key.endswith("running_var"))
            padded = functional.pad(tensor.reshape(-1, 2), (0, 1), value=fill)
            state[key] = padded.view(len(tensor), -1, 1, 1) if key in keys else padded.flatten()
    return state
