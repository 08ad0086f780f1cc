"""`jolo train` under the environment variables that Slurm 22.05 sets for a step's tasks."""

import os
import pty
import socket
import subprocess

import pytest

from models.data.splits import read_split
from models.devices import Ranks, get_ranks
from models.scoring.scores import load_scores
from models.training.slurm import SlurmStepEnvironment
from pipeline import Shards
from tests.helpers import start_jolo


def create_step_variables(rank, task_count=2, **overrides):
    variables = {
        "JOB_ID": 41,
        "JOB_NAME": "jolo",
        "NNODES": 1,
        "NODELIST": "localhost",
        "NTASKS": task_count,
        "STEP_ID": 0,
        "STEP_NODELIST": "localhost",
        "STEP_NUM_NODES": 1,
        "STEP_NUM_TASKS": task_count,
        "PROCID": rank,
        "LOCALID": rank,
        "NODEID": 0,
    }
    return {f"SLURM_{name}": str(value) for name, value in (variables | overrides).items()}


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    "allocation",
    [{}, {"JOB_NAME": "interactive", "NTASKS_PER_NODE": 4, "NNODES": 2, "NODELIST": "node[1-2]"}],
    ids=["srun -n 2", "srun -n 2 inside a larger salloc"],
)
def test_two_tasks_train_one_run(shards, quick_recipe, tmp_path, allocation):
    with socket.create_server(("127.0.0.1", 0)) as server:
        network = {"MASTER_PORT": str(server.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    options = ["--data", shards, "--out", tmp_path, "--recipe", quick_recipe, "--device", "cpu"]
    environments = [os.environ | network | create_step_variables(i, **allocation) for i in (0, 1)]
    tasks = [start_jolo("train", *options, "--stream=joint", env=env) for env in environments]
    try:
        outputs = [task.communicate(timeout=180)[0] for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert [task.returncode for task in tasks] == [0, 0], outputs
    assert [output.count("Report:") for output in outputs] == [1, 0]
    scores = load_scores(tmp_path / "streams/joint/validation.npz")
    assert scores.ids == read_split(Shards(shards), None, 0.1).validation_ids
    assert scores.probabilities.sum(axis=1) == pytest.approx(1, abs=1e-3)


def test_tasks_may_be_distributed_unevenly_over_a_part_of_the_allocation(monkeypatch):
    step = {"NODELIST": "gpu[01-08]", "STEP_NODELIST": "gpu[03,07]", "STEP_NUM_NODES": 2}
    set_variables(monkeypatch, create_step_variables(2, 3, LOCALID=0, NODEID=1, **step))
    assert get_ranks() == Ranks("srun", world_size=3, local_world_size=2, rank=2, local_rank=0)
    environment = SlurmStepEnvironment()
    assert environment.main_address == "gpu03"
    first_port = environment.main_port
    monkeypatch.setenv("SLURM_STEP_ID", "1")
    assert environment.main_port != first_port


def test_a_command_in_a_pty_shell_does_not_wait_for_the_other_tasks(monkeypatch):
    controller, terminal = pty.openpty()
    for stdin, expected in ((terminal, 1), (subprocess.DEVNULL, 4)):
        with subprocess.Popen(["sleep", "60"], stdin=stdin) as shell:
            set_variables(monkeypatch, create_step_variables(0, 4, TASK_PID=shell.pid))
            world_size = get_ranks().world_size
            shell.kill()
        assert world_size == expected
    os.close(controller)
    os.close(terminal)
