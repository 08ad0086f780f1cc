"""Validating stored JSON as dataclasses."""

from functools import cache
from typing import Any


@cache
def _get_adapter(dataclass_type: type) -> Any:
    from pydantic import TypeAdapter  # slow to import, and extraction workers do not need it

    return TypeAdapter(dataclass_type)


def parse_dataclass[T](dataclass_type: type[T], content: Any) -> T:
    """Build an instance from decoded JSON, ignoring unknown keys. Raises ValueError."""
    return _get_adapter(dataclass_type).validate_python(content)  # type: ignore[arg-type]
