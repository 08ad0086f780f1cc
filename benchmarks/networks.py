"""The backbones beside mmaction2's: clips/s, and logits from the same weights."""

import json
import subprocess
from pathlib import Path

import torch

from benchmarks.common import PROJECT_DIRECTORY, BenchmarkContext, print_result
from benchmarks.steps import BATCH_SIZE, DEVICE, create_ntu_batch, measure_step_rates
from models import Backbone, build_backbone
from models.backbones.layers import fold_batch_norms
from models.devices import configure_malloc
from models.persons import find_present_persons
from models.training.acceleration import capture_network
from models.training.checkpoint_conversion import convert_external_checkpoint

NTU = {"layout": "kinect25", "in_channels": 3, "classes": 60}
ROUND_COUNT = 3


def _compare_logits(path: Path) -> None:
    name, state = convert_external_checkpoint(path)
    network = build_backbone(name, count_absent=True, **NTU)
    network.load_state_dict(state)
    fold_batch_norms(network)
    expected, clips = torch.load(path, weights_only=True)["logits"], create_ntu_batch(4)
    with torch.no_grad():
        errors = [network(clips) - expected, network(clips[1:, :1]) - expected[1:]]
    two_person_error, one_person_error = (
        float(error.abs().max() / expected.abs().max()) for error in errors
    )
    print_result(
        f"{name} logits' relative difference",
        f"{two_person_error:.1e}; given one person, {one_person_error:.1e}",
    )
    assert max(two_person_error, one_person_error) < 1e-4


def _prepare_for_training(network: Backbone, clips: torch.Tensor, precision: str) -> None:
    if clips.is_cuda:  # as `train` does
        network.person_capacity = int(find_present_persons(clips).sum())
        capture_network(network, clips, precision)


def _measure_peer_rates(python: Path, name: str, path: Path) -> dict[str, float]:
    command = [python.absolute(), "-W", "ignore", "-m", "benchmarks.mmaction2_side", name, path]
    return json.loads(subprocess.check_output(command, cwd=PROJECT_DIRECTORY).splitlines()[-1])


def run_benchmark(context: BenchmarkContext) -> None:
    configure_malloc()  # as `train` and `evaluate` do
    print_result("on", f"{DEVICE}, batch {BATCH_SIZE}, 64 frames, 25 joints")
    for name in ("stgcn", "agcn", "stgcnpp"):  # mmaction2 has no CTR-GCN
        network = build_backbone(name, **NTU).to(memory_format=torch.channels_last)
        our_rates, peer_rates, path = [], [], context.scratch / f"{name}.pth"
        for _ in range(ROUND_COUNT):  # interleaved; each side keeps its best rate
            our_rates.append(measure_step_rates(network, fold_batch_norms, _prepare_for_training))
            peer_rates += [_measure_peer_rates(context.peer, name, path)] if context.peer else []
        for kind in our_rates[0]:
            rate, peer = (
                max((r[kind] for r in rounds), default=0) for rounds in (our_rates, peer_rates)
            )
            comparison = f" against {peer:.1f}: {rate / peer:.1f}x" if peer else ""
            print_result(f"{name} {kind}, clips/s", f"{rate:.1f}{comparison}", "2x" if peer else "")
        if peer_rates and name != "agcn":
            _compare_logits(path)
