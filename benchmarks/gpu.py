"""The flow kernel's rate, and the networks on a GPU."""

from dataclasses import replace

import cupy

from benchmarks import networks
from benchmarks.common import BenchmarkContext, measure_median_seconds, print_result
from pipeline.diagnostics.environment_check import create_test_batch
from pipeline.flow.config import POOLED_PATCH_SIZE, FlowConfig
from pipeline.flow.cuda import CudaSolver
from pipeline.utils.cuda import CudaDevice


def run_benchmark(context: BenchmarkContext) -> None:
    print_result("on", cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    solver = CudaSolver(FlowConfig(), CudaDevice(0))
    for pairs in (560, 4096, 16384):
        batch = create_test_batch(pairs, step=1)
        arrays = {
            name: cupy.array(getattr(batch, name), order="C")
            for name in ("crops", "centers", "pairs")
        }
        resident = replace(batch, **arrays)

        def launch(resident: object = resident) -> None:
            solver.launch(resident, POOLED_PATCH_SIZE)
            cupy.cuda.Device().synchronize()

        kernel_seconds, total_seconds = measure_median_seconds(
            launch, lambda batch=batch: solver.solve_pooled(batch), repeats=20
        )
        text = f"{pairs / kernel_seconds:,.0f}; with transfers {pairs / total_seconds:,.0f}"
        print_result(f"pairs/s in launches of {pairs:,}", text, "1,000,000")
    networks.run_benchmark(context)
