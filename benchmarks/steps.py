"""Timing a network's training step and its inference. Both sides of the comparison use this."""

import copy
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.common import measure_median_seconds
from models.devices import select_precision

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_SIZE = 64 if DEVICE == "cuda" else 8
# Emulated, bfloat16 is so slow that nobody would train in it.
_HAS_BF16 = select_precision(torch.device(DEVICE)) == "bf16-mixed"


def create_ntu_batch(batch: int = BATCH_SIZE) -> torch.Tensor:
    """A quarter of the clips have two persons. NTU-60 has 11 in 60, and NTU-120 26 in 120."""
    clips = torch.randn(batch, 2, 64, 25, 3, generator=torch.Generator().manual_seed(0))
    clips[batch // 4 :, 1] = 0
    return clips


def measure_step_rates(
    network: nn.Module,
    prepare_for_inference: Callable[[nn.Module], object],
    prepare_for_training: Callable[[nn.Module, torch.Tensor, str], object] = lambda *_: None,
) -> dict[str, float]:
    clips, labels = create_ntu_batch().to(DEVICE), torch.arange(BATCH_SIZE, device=DEVICE) % 60
    frozen, training_states = copy.deepcopy(network).to(DEVICE), {}
    prepare_for_inference(frozen)
    for mixed in (False, True):
        trained = copy.deepcopy(network).to(DEVICE).train()
        prepare_for_training(trained, clips, "bf16-mixed" if mixed else "32-true")
        optimizer = torch.optim.SGD(trained.parameters(), 1e-3, momentum=0.9, nesterov=True)
        training_states[mixed] = trained, optimizer

    def train(mixed: bool) -> float:
        trained, optimizer = training_states[mixed]
        with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
            loss = nn.functional.cross_entropy(trained(clips), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    def infer(mixed: bool) -> torch.Tensor:
        with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
            return frozen(clips).cpu()

    return {
        f"{name} {precision}": BATCH_SIZE
        / measure_median_seconds(lambda s=step, m=mixed: s(m), repeats=5)[0]
        for name, step in (("training", train), ("inference", infer))
        for precision, mixed in (("fp32", False), ("bf16", True))
        if _HAS_BF16 or not mixed
    }
