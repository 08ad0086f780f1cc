"""How fast augmented batches of NTU's size reach the trainer, on one core."""

import time
from dataclasses import replace

import numpy as np
import torch

from benchmarks.common import BenchmarkContext, print_result
from benchmarks.generated import create_ntu_stream, write_ntu_sized_shards
from models.data.loader import BatchLoader, ClipDataset
from models.devices import configure_malloc

CLIP_COUNT, ROUND_COUNT = 2048, 3
BATCH_SIZE = 16  # the CPU's micro-batch


def measure_loader_rate(loader: BatchLoader) -> float:
    indices = np.random.default_rng(0).permutation(CLIP_COUNT)
    start = time.process_time()
    for _ in loader.generate_batches(indices, BATCH_SIZE, seed=0):
        pass
    return CLIP_COUNT / (time.process_time() - start)


def run_benchmark(context: BenchmarkContext) -> None:
    configure_malloc()  # as `train` does
    thread_count, device = torch.get_num_threads(), torch.device("cpu")
    torch.set_num_threads(1)
    shards = write_ntu_sized_shards(context.scratch, CLIP_COUNT, flow=True)
    for name, person_count in (("joint", 1), ("joint", 2), ("bone-motion", 2), ("jfp", 2)):
        stream = create_ntu_stream(shards, name, "stgcnpp")
        stream = replace(stream, model_config=replace(stream.model_config, persons=person_count))
        clips = ClipDataset(shards, stream, shards.ids)
        resident, streamed = (
            max(measure_loader_rate(BatchLoader(clips, device, packed)) for _ in range(ROUND_COUNT))
            for packed in (clips.load_resident_clips(device), None)
        )
        print_result(
            f"{name}, {person_count} persons, clips per core-second",
            f"{resident:,.0f} from memory; {streamed:,.0f} from the shards",
            "" if name == "jfp" else "10,000",
        )
    torch.set_num_threads(thread_count)
