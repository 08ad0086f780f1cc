import subprocess
import sys

import pytest

from pipeline import Shards
from tests.helpers import PROJECT_DIRECTORY, write_tiny_dataset

FINALIZER_PROGRAM = """
import signal, time
import cli

class Finalized:
    def __del__(self):
        signal.raise_signal(signal.{name})

@cli.main.command()
def wait():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.{name}, signal.default_int_handler)
    Finalized()
    time.sleep(20)

cli.main(["wait"])
"""
INTERRUPTING_PROGRAM = """
import concurrent.futures._base, multiprocessing, os, signal, time
import cli, pipeline.shards.writer

def call_and_interrupt(*arguments, function={target}):
    result = function(*arguments)
    time.sleep(0.1)
    os.killpg(0, signal.SIGINT)  # as a terminal does
    time.sleep(0.1)
    return result

{target} = call_and_interrupt
signal.signal(signal.SIGINT, signal.default_int_handler)
cli.main()
"""


def run_until_aborted(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    process = subprocess.run(
        command, cwd=PROJECT_DIRECTORY, capture_output=True, text=True, timeout=60, process_group=0
    )
    assert (process.returncode, process.stderr.split()[-1]) == (1, "Aborted!")
    assert "Traceback" not in process.stderr
    return process.stderr.strip()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_during_a_finalizer_stops_the_command(name):
    assert run_until_aborted(FINALIZER_PROGRAM.format(name=name)) == "Aborted!"


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ("extract", "concurrent.futures._base._AcquireFutures.__enter__"),
        ("check", "concurrent.futures._base._AcquireFutures.__enter__"),
        ("check", "multiprocessing.process.BaseProcess.start"),
    ],
)
def test_a_signal_while_futures_are_locked_or_workers_start_stops_the_command(
    command, target, tmp_path
):
    program = INTERRUPTING_PROGRAM.format(target=target)
    options = ["--out", tmp_path / "shards"] if command == "extract" else []
    root = write_tiny_dataset(tmp_path / "clips", 4)
    run_until_aborted(program, command, "--root", root, "--workers", "1", *options)


def test_a_signal_between_two_shard_writes_loses_no_clip(tmp_path):
    program = INTERRUPTING_PROGRAM.format(target="pipeline.shards.writer.write_shard")
    root = write_tiny_dataset(tmp_path / "clips", 4)
    run_until_aborted(program, "extract", "--root", root, "--out", tmp_path / "shards")
    assert len(Shards(tmp_path / "shards").ids_with("jfp")) == 4
