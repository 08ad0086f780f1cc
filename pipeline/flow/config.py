"""The TV-L1 settings shared by the CPU solver and the CUDA kernel."""

from dataclasses import dataclass
from typing import NamedTuple

PATCH_SIZE = 32  # width and height at which flow is solved
POOLED_PATCH_SIZE = 8  # width and height of a stored patch


class PyramidLevel(NamedTuple):
    size: int
    warp_count: int
    iteration_count: int  # per warp


@dataclass(frozen=True)
class FlowConfig:
    """TV-L1 after Zach, Pock and Bischof, for gray levels of 0 to 255.

    Iteration counts are fixed: a convergence test would cost a block-wide reduction on the GPU, and
    rounding would make the two devices stop at different iterations.
    """

    levels: tuple[PyramidLevel, ...] = (
        PyramidLevel(11, 3, 12),
        PyramidLevel(20, 3, 12),
        PyramidLevel(PATCH_SIZE, 2, 20),
    )
    data_weight: float = 0.3  # lambda
    coupling: float = 0.35  # theta
    dual_step: float = 0.25  # tau

    def __post_init__(self) -> None:
        sizes = [level.size for level in self.levels]
        if any(min(level) < 1 for level in self.levels):
            raise ValueError(f"level sizes and counts must be at least 1, got {self.levels}")
        if not sizes or sizes != sorted(set(sizes)) or sizes[0] < 4 or sizes[-1] != PATCH_SIZE:
            raise ValueError(f"level sizes must increase from >= 4 to {PATCH_SIZE}, got {sizes}")

    @property
    def solver_coefficients(self) -> tuple[float, float, float]:
        """The data step's limit, the coupling and the dual rate, as the solvers use them."""
        return self.data_weight * self.coupling, self.coupling, self.dual_step / self.coupling
