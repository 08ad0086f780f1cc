"""Unpickling of built-in data types and NumPy arrays without calling any global in the pickle.

NumPy's constructors are excluded too, because a crafted pickle can make them interpret its bytes
as pointers. Stubs receive each array's bytes and decode them as numbers or fixed-width strings.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import JoloError


class _DtypeStub:
    def __init__(self, code: str, *flags: object) -> None:
        self.dtype = np.dtype(str(code))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _ArrayStub:
    """Placeholder for an ndarray; `np.asarray` returns the decoded array."""

    def __init__(self, *ignored: object) -> None:
        self._array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, stub, is_fortran, data = state[-4:]
        self._array = _decode_array(data, stub, shape, "F" if is_fortran else "C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype)


def _decode_array(
    data: bytes | str, stub: _DtypeStub, shape: Any, order: Any, *axes: Any
) -> np.ndarray:
    if stub.dtype.kind not in "biufSU":
        raise pickle.UnpicklingError(f"expected a numeric or string dtype, got {stub.dtype}")
    buffer = _encode_latin1(data) if isinstance(data, str) else bytes(data)
    values = np.frombuffer(buffer, stub.dtype)
    if order == "K":  # stored in memory order, with the permutation that restores the axes
        return values.reshape(shape).transpose(*axes)
    return values.reshape(shape, order=order)


def _create_array_stub(*arguments: Any) -> _ArrayStub:
    array = _ArrayStub()
    array._array = _decode_array(*arguments)
    return array


def _encode_latin1(text: str = "", encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


_NUMPY_STUBS = {
    "dtype": _DtypeStub,
    "ndarray": _ArrayStub,
    "_reconstruct": _ArrayStub,
    "_frombuffer": _create_array_stub,
    "scalar": lambda stub, data: _decode_array(data, stub, (), "C").item(),
}
_STDLIB_STUBS = {
    "_codecs.encode": _encode_latin1,
    "__builtin__.bytes": _encode_latin1,
    "collections.OrderedDict": dict,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stub = _NUMPY_STUBS.get(name) if module.split(".")[0] == "numpy" else None
        stub = stub or _STDLIB_STUBS.get(f"{module}.{name}")
        if stub is None:
            raise pickle.UnpicklingError(f"global {module}.{name} is not allowed")
        return stub


def load_restricted_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return _RestrictedUnpickler(file, encoding="latin1").load()
        except Exception as error:  # a corrupt pickle can raise almost any exception
            raise JoloError(f"{path}: not a pickle of plain data and arrays: {error}") from error
