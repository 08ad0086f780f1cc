"""Feature extraction from videos and poses to HDF5 shards. Never imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.errors import JoloError
    from pipeline.flow.solvers import patch_flow
    from pipeline.shards.reader import Shards

# Loaded on first use, so that `--help` and worker processes import only what they need.
_LAZY_EXPORTS = {"JoloError": "errors", "Shards": "shards.reader", "patch_flow": "flow.solvers"}
__all__ = ["JoloError", "Shards", "patch_flow"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)
