"""Each case runs in a new interpreter, because pytest's process has libraries' threads."""

import subprocess
import sys

import pytest

from tests.helpers import PROJECT_DIRECTORY


def run_program(program):
    imports = "import multiprocessing, os, signal\nfrom pipeline.utils.forked_call import *\n"
    command = [sys.executable, "-c", imports + program]
    result = subprocess.run(
        command, cwd=PROJECT_DIRECTORY, capture_output=True, text=True, timeout=60
    )
    assert result.stderr == ""
    return result.stdout.strip()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [("bytes(1 << 20)", "1048576"), ("1 / 0", "None"), ("os._exit(1)", "None")],
)
def test_a_call_gives_its_result_or_none_and_prints_nothing(expression, expected):
    program = f"""
with call_in_fork(lambda: {expression}) as receive_result:
    print((result := receive_result()) and len(result))
"""
    assert run_program(program) == expected


def test_an_interrupt_ends_the_process():
    program = """
try:
    with call_in_fork(signal.pause):
        [process] = multiprocessing.active_children()
        raise KeyboardInterrupt
except KeyboardInterrupt:
    process.join(timeout=30)
    print(process.is_alive())
"""
    assert run_program(program) == "False"


def test_the_process_does_not_run_exit_handlers():
    program = """
import atexit
with call_in_fork(lambda: atexit.register(print, "handler") and 1) as receive_result:
    print(receive_result())
    for process in multiprocessing.active_children():
        process.join()
"""
    assert run_program(program) == "1"
