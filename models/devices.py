"""Device and precision selection, allocator tuning and distributed ranks."""

import ctypes
import gc
import math
import os
import platform
from dataclasses import dataclass

import torch

from pipeline.errors import JoloError

# Fixed, because a job's memory limit may be far below the machine's. Datasets above it take so
# long to train on a CPU that reading them does not matter.
_CPU_MEMORY_BUDGET = 1 << 30


def resolve_torch_device(device: str) -> torch.device:
    """Resolve `auto`, `cpu` or `cuda`."""
    if device not in ("auto", "cpu", "cuda"):
        raise JoloError(f"unknown device {device!r}; expected auto, cpu or cuda")
    use_cuda = device != "cpu" and torch.cuda.is_available()
    if device == "cuda" and not use_cuda:
        raise JoloError("no usable GPU for --device cuda: PyTorch detects none. Use --device cpu")
    return torch.device("cuda" if use_cuda else "cpu")


def select_precision(device: torch.device) -> str:
    """Select mixed precision only with hardware support, because emulation is slower."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16-mixed" if has_bf16 else "16-mixed"
    return "bf16-mixed" if torch.cpu._is_avx512_bf16_supported() else "32-true"


def release_memory() -> None:
    """Free the clips and CUDA graphs of finished streams, which Lightning holds in a cycle."""
    gc.collect()
    torch.cuda.empty_cache()


def get_memory_budget(device: torch.device) -> float:
    """Return the bytes that resident clips may use, which leaves most for the network."""
    if device.type == "cuda":
        release_memory()
        return 0.4 * torch.cuda.mem_get_info(device)[0]
    return _CPU_MEMORY_BUDGET


def configure_malloc() -> None:
    """Make glibc retain freed activation memory, to avoid page faults on every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


@dataclass(frozen=True)
class Ranks:
    """This process's position in a distributed job."""

    launcher: str | None = None  # "torchrun" or "srun"
    world_size: int = 1
    local_world_size: int = 1  # processes on this node; for srun, the mean over nodes
    rank: int = 0
    local_rank: int = 0


def get_ranks() -> Ranks:
    def read_integer(name: str) -> int:
        return int(os.environ.get(name, 1))

    if "LOCAL_WORLD_SIZE" in os.environ:
        names = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK", "LOCAL_RANK")
        return Ranks("torchrun", *map(read_integer, names))
    if (task_count := read_integer("SLURM_STEP_NUM_TASKS")) > 1 and not _is_in_srun_shell():
        local_world_size = math.ceil(task_count / read_integer("SLURM_STEP_NUM_NODES"))
        indices = map(read_integer, ("SLURM_PROCID", "SLURM_LOCALID"))
        return Ranks("srun", task_count, local_world_size, *indices)
    return Ranks()


def _is_in_srun_shell() -> bool:
    """Whether this process runs in `srun -n N --pty bash`, whose other tasks do not run it."""
    task_pid = os.environ.get("SLURM_TASK_PID", str(os.getpid()))
    stdin_path = os.path.realpath(f"/proc/{task_pid}/fd/0")
    return task_pid != str(os.getpid()) and stdin_path.startswith("/dev/pts/")


def select_rank_device(device: torch.device) -> torch.device:
    """Select this rank's GPU. With --gpus-per-task, each task sees its own at index 0."""
    if device.type != "cuda":
        return device
    torch.cuda.set_device(index := get_ranks().local_rank % torch.cuda.device_count())
    return torch.device("cuda", index)


def is_first_rank() -> bool:
    return get_ranks().rank == 0
