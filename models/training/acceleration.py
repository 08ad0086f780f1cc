"""Static shapes, compilation and CUDA graphs for a network's training step."""

import sys
import warnings
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from models.backbones.registry import Backbone
from models.data.loader import BatchLoader
from models.data.sampler import TrainingSampler
from models.devices import release_memory
from models.streams import StreamNetwork

# Capture runs the network four times, and instantiates two graphs.
_MIN_CAPTURE_STEP_COUNT = 50
_AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def accelerate_network(
    network: StreamNetwork, loader: BatchLoader, sampler: TrainingSampler, precision: str
) -> None:
    """Prepare `network` in place. Call it before the optimizer and DDP are created."""
    stream, is_cuda = loader.dataset.stream, loader.device.type == "cuda"
    epoch_count, should_compile = stream.schedule.epochs or 0, stream.model_config.recipe.compile
    if isinstance(network.body, Backbone) and (is_cuda or should_compile):
        # One more epoch may recompute the batch norm statistics.
        network.body.person_capacity = sampler.compute_person_capacity(epoch_count + 1)
    if should_compile:
        blocks = getattr(network.body, "blocks", None)
        (blocks if isinstance(blocks, nn.Sequential) else network.body).compile()
    if is_cuda and epoch_count * sampler.batch_count >= _MIN_CAPTURE_STEP_COUNT:
        inputs, _ = next(loader.generate_batches(sampler.sample_epoch(0)[0], sampler.batch_size, 0))
        capture_network(network.to(loader.device), inputs.clone(), precision)


def _create_autocast(precision: str) -> AbstractContextManager[object]:
    """A CUDA graph must cast the weights at every replay, so the casts are not cached."""
    dtype = _AUTOCAST_DTYPES.get(precision)
    return torch.autocast("cuda", dtype, enabled=dtype is not None, cache_enabled=False)


def capture_network(network: nn.Module, inputs: Tensor, precision: str) -> None:
    """Replace the forward and backward passes in training mode with CUDA graphs, if possible."""
    release_memory()  # destroying an earlier graph during the capture would invalidate it
    # The graphs keep the gradient accumulators on the capture's stream, which is harmless.
    warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
    buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
    stream, generator = (
        torch.cuda.current_stream(),
        torch.cuda.default_generators[inputs.get_device()],
    )
    generator_state = generator.clone_state()
    try:
        with _create_autocast(precision):
            torch.cuda.make_graphed_callables(network.train(), (inputs,), allow_unused_input=True)
    except Exception as error:  # a user's backbone may do anything
        # A failed capture leaves its own stream current, and the generator in capture mode.
        torch.cuda.set_stream(stream)
        generator.graphsafe_set_state(generator_state)
        reason = str(error).strip().partition("\n")[0]
        print(f"CUDA graph capture failed, so training runs eagerly: {reason}", file=sys.stderr)
    finally:
        with torch.no_grad():  # the warm-up passes updated the batch norm statistics
            for buffer, value in buffers:
                buffer.copy_(value)


def release_graphs(network: nn.Module) -> None:
    """Undo `capture_network`, whose graphs have the batch norms' momentum as a constant."""
    vars(network).pop("forward", None)
