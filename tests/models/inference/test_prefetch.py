import json
import subprocess
import sys

import pytest

from tests.helpers import PROJECT_DIRECTORY, run_jolo

# The parent cannot import Recognizer, so a result can only be from the child's features.
PROGRAM = """
import sys
import cli

sys.modules["models.inference.recognizer"] = None
try:
    cli.main()
finally:
    assert "numba" not in sys.modules
"""


@pytest.mark.parametrize("is_archive", [False, True])
def test_a_new_process_prefetches_the_features_and_gives_the_same_scores(
    run, dataset, is_archive, tmp_path
):
    if is_archive:
        run_jolo("export", run, "--out", run := tmp_path / "model.jolo")
    arguments = ["predict", run, dataset / "squat/s3-0.mp4", "--json", "--device", "cpu"]
    command = [sys.executable, "-c", PROGRAM, *arguments]
    actual, expected = (
        {row["label"]: row["score"] for row in json.loads(output)["predictions"]}
        for output in (
            subprocess.check_output(command, cwd=PROJECT_DIRECTORY),
            run_jolo(*arguments).stdout,
        )
    )
    assert actual == pytest.approx(expected, abs=1e-5)


def test_videos_after_the_first_use_the_loaded_run(run, dataset, tmp_path):
    program = (
        "import sys, cli\n"
        "def print_load(event, arguments):\n"
        "    if event == 'open' and str(arguments[0]).endswith('rejection.json'): print('load')\n"
        "sys.addaudithook(print_load)\n"
        "cli.main()\n"
    )
    videos = [dataset / "squat/s3-0.mp4", tmp_path / "missing.mp4", dataset / "squat/s2-0.mp4"]
    command = [sys.executable, "-c", program, "predict", run, *videos, "--json", "--device", "cpu"]
    process = subprocess.run(command, cwd=PROJECT_DIRECTORY, capture_output=True, text=True)
    assert process.returncode == 1 and "missing.mp4" in process.stderr
    load, *lines = process.stdout.splitlines()
    assert load == "load"
    assert [json.loads(line)["video"] for line in lines] == list(map(str, videos[::2]))
