"""Device selection for flow computation."""

import ctypes
from dataclasses import dataclass

from pipeline.errors import JoloError
from pipeline.flow import opencv


@dataclass(frozen=True)
class DeviceSelection:
    gpu_count: int  # 0 means the CPU
    description: str


def _get_cupy_gpu_count() -> int:
    try:
        ctypes.CDLL("libcuda.so.1")  # fails at once, where importing CuPy takes half a second
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount())
    except OSError as error:
        raise JoloError("no NVIDIA driver is installed") from error
    except ImportError as error:
        raise JoloError(f"CuPy does not load ({error}); install the `cuda` extra") from error
    except RuntimeError as error:
        raise JoloError(f"CUDA finds no GPU ({error})") from error


def select_devices(device: str, backend: str = "fused") -> DeviceSelection:
    """Resolve `auto`, `cpu` or `cuda` for a flow backend."""
    if device not in ("auto", "cpu", "cuda"):
        raise JoloError(f"unknown device {device!r}; expected auto, cpu or cuda")
    if device == "cpu":
        return DeviceSelection(0, "the CPU")
    try:
        gpu_count = opencv.get_gpu_count() if backend == "opencv" else _get_cupy_gpu_count()
    except JoloError as error:
        if device == "cuda":
            raise JoloError(f"no usable GPU for --device cuda: {error}") from error
        return DeviceSelection(0, f"the CPU ({error})")
    return DeviceSelection(gpu_count, f"{gpu_count} CUDA GPU(s)")
