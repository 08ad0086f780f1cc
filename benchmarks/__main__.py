import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.common import BenchmarkContext

DEFAULT_NAMES = ("flow", "extraction", "loader", "networks", "prediction", "live")
OPTIONAL_NAMES = ("scale", "memory", "gpu", "gpu_training", "gpu_extraction")
NAMES_THAT_NEED_DATA = ("flow", "extraction", "prediction", "live", "gpu_extraction")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"of {', '.join(DEFAULT_NAMES + OPTIONAL_NAMES)}")
    parser.add_argument("--data", type=Path, help="the directory of real files")
    parser.add_argument("--peer", type=Path, help="a Python that has mmaction2")
    arguments = parser.parse_args()
    for name in arguments.names or DEFAULT_NAMES:
        print(f"\n{name}", flush=True)
        if name in NAMES_THAT_NEED_DATA and not arguments.data:
            print("  skipped: it needs real files; give DATA=")
            continue
        with tempfile.TemporaryDirectory() as directory:
            data = arguments.data and arguments.data.absolute()
            import_module(f"benchmarks.{name}").run_benchmark(
                BenchmarkContext(data, arguments.peer, Path(directory))
            )


if __name__ == "__main__":
    main()
