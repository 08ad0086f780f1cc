import subprocess
import sys

from tests.helpers import PROJECT_DIRECTORY


def test_skipping_teardown_keeps_the_status_the_output_and_the_exit_handlers():
    program = (
        "import atexit, sys\n"
        "from pipeline.utils.startup import skip_teardown\n"
        "class Finalized:\n"
        "    def __del__(self): print('finalized')\n"
        "instance = Finalized()\n"
        "with skip_teardown():\n"
        "    atexit.register(print, 'handled')\n"
        "    sys.exit(3)\n"
    )
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=PROJECT_DIRECTORY, capture_output=True, text=True
    )
    assert (process.returncode, process.stdout) == (3, "handled\n")
