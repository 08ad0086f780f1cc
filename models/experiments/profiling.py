"""The cost of a forward pass, for the paper's Table 4."""

import time
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from models.backbones.layers import fold_batch_norms
from models.backbones.registry import build_backbone


@dataclass(frozen=True)
class ModelProfile:
    parameter_count: int
    multiply_adds: int  # convolutions only, as in the paper
    seconds: float
    memory_bytes: int  # weights plus peak activations


class _PeakMemoryTracker(TorchDispatchMode):
    """Tracks the peak total size of the live tensors that operators return, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self._live_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak_bytes = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self._live_storages.add(result.untyped_storage())
            live_bytes = sum(storage.nbytes() for storage in self._live_storages)
            self.peak_bytes = max(self.peak_bytes, live_bytes)
        return result


@torch.no_grad()
def profile_branch(backbone: str, patches: bool, device: torch.device) -> ModelProfile:
    """Profile the published S-branch, or P-branch if `patches`, on one two-person NTU-60 clip."""
    layout, shape = ("jolo14", (128, 14, 64)) if patches else ("kinect25", (300, 25, 3))
    network = build_backbone(backbone, layout=layout, in_channels=shape[2], classes=60)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    fold_batch_norms(network.to(device, memory_format=torch.channels_last))  # type: ignore[call-overload]
    clip = torch.randn(1, 2, *shape, device=device)
    with FlopCounterMode(display=False) as counter:
        network(clip)
    with _PeakMemoryTracker() as memory:
        network(clip)
    durations = []
    for _ in range(5):
        start = time.perf_counter()
        network(clip).cpu()
        durations.append(time.perf_counter() - start)
    flop_count = counter.get_flop_counts()["Global"][torch.ops.aten.convolution]
    memory_bytes = 4 * parameter_count + memory.peak_bytes
    return ModelProfile(parameter_count, flop_count // 2, min(durations), memory_bytes)
