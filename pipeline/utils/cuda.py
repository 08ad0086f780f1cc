"""Memory allocation and kernel compilation on one CUDA GPU, through CuPy."""

import ctypes
from importlib import resources
from typing import Any

import numpy as np

THREADS_PER_BLOCK = 256  # of every kernel
_SCHEDULE_BLOCKING_SYNC = 4


def read_kernel_source(package: str, file_name: str, **constants: int) -> str:
    """Return a `.cu` resource, preceded by one line that defines `constants` and the block size."""
    constants = {"THREADS_PER_BLOCK": THREADS_PER_BLOCK, **constants}
    definitions = ", ".join(f"{name} = {value}" for name, value in constants.items())
    source = resources.files(package).joinpath(file_name).read_text()
    return f"constexpr int {definitions};\n{source}"


class CudaDevice:
    """Thread-safe. All operations use the default stream, on which FFmpeg writes frames."""

    def __init__(self, index: int) -> None:
        import cupy

        self.index, self._cupy = index, cupy

    def use_blocking_sync(self) -> None:
        """Make this process sleep, not spin, while it waits for the GPU."""
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        driver.cuDevicePrimaryCtxSetFlags_v2(self.index, _SCHEDULE_BLOCKING_SYNC)

    def activate(self) -> None:
        """Make the GPU's primary context current in the calling thread."""
        self._cupy.cuda.runtime.setDevice(self.index)
        self._cupy.cuda.runtime.free(0)  # CuPy skips setDevice if the index is unchanged

    def compile_kernel(self, source: str, name: str) -> Any:
        """Return the kernel as a callable of (grid, block, arguments)."""
        self.activate()
        kernel = self._cupy.RawKernel(source, name, options=("--std=c++17",))
        kernel.compile()
        return kernel

    def allocate(self, shape: tuple[int, ...], dtype: type) -> Any:
        return self._cupy.empty(shape, dtype)

    def upload(self, array: Any, dtype: type) -> Any:
        """Return a contiguous device array, without a copy if `array` already is one."""
        return self._cupy.asarray(array, dtype, order="C")

    def download(self, array: Any) -> np.ndarray:
        return array.get()
