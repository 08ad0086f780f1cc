"""The presence of persons in a batch, in which an absent person is all zeros."""

from torch import Tensor


def find_present_persons(x: Tensor) -> Tensor:
    """Return a (clips, persons) mask."""
    return x.flatten(2).abs().amax(dim=2) != 0  # `any` is not vectorized for floats
