"""Training, evaluation and inference on the shards that `pipeline` writes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from models.backbones.registry import (
        Backbone,
        BackboneConfig,
        build_backbone,
        register_backbone,
    )
    from models.inference.online import OnlineRecognizer
    from models.inference.recognizer import Recognizer

__all__ = [
    "Backbone",
    "BackboneConfig",
    "OnlineRecognizer",
    "Recognizer",
    "build_backbone",
    "register_backbone",
]
_RECOGNIZER_MODULES = {"OnlineRecognizer": "inference.online", "Recognizer": "inference.recognizer"}


def __getattr__(name: str) -> Any:
    """Import on first use, because torch and the decoders are slow to load."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name = _RECOGNIZER_MODULES.get(name, "backbones.registry")
    return getattr(import_module(f"models.{module_name}"), name)
