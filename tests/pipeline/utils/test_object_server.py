import numpy as np

from pipeline.diagnostics.environment_check import create_test_batch
from pipeline.flow.config import FlowConfig
from pipeline.flow.solvers import build_solver
from pipeline.utils.object_server import start_server
from pipeline.utils.process_pool import WorkerPool


def test_workers_call_a_solver_in_the_server_process():
    batches = [create_test_batch(5, seed=seed) for seed in range(4)]
    local_solver = build_solver("fused", FlowConfig(), None)
    with (
        start_server(build_solver, "fused", FlowConfig(), None) as proxy,
        WorkerPool(proxy.solve_pooled, 2) as pool,
    ):
        results = [pair for completed in pool.map_unordered(batches) for pair in completed]
    assert len(results) == 4
    assert all(np.array_equal(flow, local_solver.solve_pooled(batch)) for batch, flow in results)
