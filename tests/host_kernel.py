"""The CUDA kernels' source compiled for the host, with a matching device and decoder."""

import ctypes
import re
import subprocess
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from pipeline.flow import cuda
from pipeline.video import device_frame
from pipeline.video.nvdec import NvdecReader

_launch_lock = threading.Lock()  # the host build keeps a block's state in static variables


def compile_for_host(directory):
    """A library with a `launch_NAME(block_count, reverse_threads, *arguments)` for each kernel."""
    source = (
        cuda.SOURCE + device_frame.SOURCE.partition("\n")[2]
    )  # THREADS_PER_BLOCK is defined once
    pattern = r"__global__ void (?:__launch_bounds__\(.*?\)\s+)?(\w+)\((.*?)\)"
    for name, parameters in re.findall(pattern, source, re.DOTALL):
        arguments = ", ".join(re.findall(r"(\w+)(?:,|$)", parameters))
        source += (
            f'extern "C" void launch_{name}(int block_count, int reverse_threads, {parameters}) '
            "{ run_blocks(block_count, THREADS_PER_BLOCK, reverse_threads, "
            f"[=] {{ {name}({arguments}); }}); }}\n"
        )
    library, header = directory / "kernels.so", Path(__file__).with_name("cuda_on_host.h")
    command = ["g++", "-std=c++17", "-O2", "-shared", "-fPIC", "-include", header, "-o", library]
    subprocess.run([*command, "-x", "c++", "-"], input=source, text=True, check=True)
    return library


@dataclass(frozen=True)
class HostDevice:
    """CudaDevice's interface on NumPy arrays. `reverse_threads` reverses a block's thread order."""

    library: Path
    reverse_threads: bool = False

    def activate(self):
        pass

    def compile_kernel(self, source, name):
        launch = ctypes.CDLL(str(self.library))[f"launch_{name}"]

        def call(grid, block, arguments):
            converted = [
                a.ctypes if a.ndim else np.ctypeslib.as_ctypes_type(a.dtype)(a) for a in arguments
            ]
            with _launch_lock:
                launch(*grid, int(self.reverse_threads), *converted)

        return call

    def allocate(self, shape, dtype):
        return np.full(shape, 77, dtype)  # a value that a kernel fails to write is noticed

    def upload(self, array, dtype):
        return np.ascontiguousarray(array, dtype)

    def download(self, array):
        return array


class SoftwareNvdecReader(NvdecReader):
    """FFmpeg's software decoders in the NVDEC role."""

    created_decoder_count = 0

    def create_hwaccel(self):
        self.created_decoder_count += 1

    def is_on_device(self, frame):
        return True


@dataclass(frozen=True)
class HostBackend:
    """NvdecBackend's interface."""

    library: Path
    reader_class: type = SoftwareNvdecReader
    gpu: int = 0

    def load(self, settings):
        device = HostDevice(self.library)
        return cuda.CudaSolver(settings.solver, device), partial(self.reader_class, device)
