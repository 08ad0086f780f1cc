"""A float32 SIMD vector for Numba, for loops that LLVM does not vectorize or schedule well.

Vectors support `abs` and `math.floor`, and with vectors or float32 scalars `+`, `-`,
`*`, `/`, `min`, `max` and `<=`, which gives 1 or 0. Loads and stores do not check bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_CPU_FEATURES = binding.get_host_cpu_features()
LANES = 16 if _CPU_FEATURES.get("avx512f") else 8
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_FASTMATH_FLAGS = ("contract", "nsz", "nnan")  # the same as `jit_fast`


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("float32_vector")
register_model(_VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _LLVM_VECTOR)
)


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), _LLVM_VECTOR.as_pointer())


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """Load array[index : index + LANES] of a contiguous float32 array."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_pointer(context, builder, signature, arguments), align=4)

    return _VECTOR(array, types.intp), codegen


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store a vector, or a float32 in every lane, at array[index : index + LANES]."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = _broadcast(builder, arguments[2])
        builder.store(vector, _get_pointer(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, vector), codegen


@intrinsic
def gather_vector(_: Any, array: Any, start: Any, rows: Any) -> Any:
    """Load array[start + rows[lane] * LANES + lane] into each lane. `rows` is integer-valued."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _get_pointer(context, builder, signature, arguments)
        indices = builder.fptosi(arguments[2], ir.VectorType(cgutils.int32_t, LANES))
        result = _LLVM_VECTOR(ir.Undefined)
        for lane in map(cgutils.int32_t, range(LANES)):
            row = builder.gep(first, [builder.extract_element(indices, lane)])
            element = builder.gep(builder.bitcast(row, ir.FloatType().as_pointer()), [lane])
            result = builder.insert_element(result, builder.load(element), lane)
        return result

    return _VECTOR(array, types.intp, _VECTOR), codegen


@intrinsic
def estimate_rsqrt(_: Any, vector: Any) -> Any:
    """Return 1 / sqrt(vector) to a relative error of 4e-4. The low bits depend on the CPU model."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def shuffle(first: Any, second: Any, lanes: range) -> Any:
            mask = ir.VectorType(cgutils.int32_t, len(lanes))(list(lanes))
            return builder.shuffle_vector(first, second, mask)

        [value] = arguments
        if not _CPU_FEATURES.get("avx"):
            root = _call_intrinsic(builder, f"llvm.sqrt.v{LANES}f32", value)
            return builder.fdiv(_LLVM_VECTOR(1.0), root)
        parts = [shuffle(value, value, range(start, start + 8)) for start in range(0, LANES, 8)]
        parts = [_call_intrinsic(builder, "llvm.x86.avx.rsqrt.ps.256", part) for part in parts]
        return shuffle(parts[0], parts[-1], range(LANES))

    return _VECTOR(_VECTOR), codegen


def _broadcast(builder: Any, value: Any) -> Any:
    if value.type == _LLVM_VECTOR:
        return value
    first = builder.insert_element(_LLVM_VECTOR(ir.Undefined), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, LANES)(None))


def _call_intrinsic(builder: Any, name: str, *arguments: Any) -> Any:
    function_type = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


def _register_unary(function: Any, name: str) -> None:
    type_callable(function)(lambda _: lambda a: _VECTOR if a == _VECTOR else None)
    lower_builtin(function, _VECTOR)(
        lambda _, builder, __, values: _call_intrinsic(builder, f"llvm.{name}.v{LANES}f32", *values)
    )


def _register_binary(function: Any, build: Callable[..., Any]) -> None:
    operands = [(_VECTOR, _VECTOR), (_VECTOR, types.float32), (types.float32, _VECTOR)]
    type_callable(function)(lambda _: lambda a, b: _VECTOR if (a, b) in operands else None)
    for pair in operands:
        lower_builtin(function, *pair)(
            lambda _, builder, __, values: build(builder, *(_broadcast(builder, v) for v in values))
        )


_register_unary(abs, "fabs")
_register_unary(math.floor, "floor")
_register_binary(operator.add, lambda ir, a, b: ir.fadd(a, b, flags=_FASTMATH_FLAGS))
_register_binary(operator.sub, lambda ir, a, b: ir.fsub(a, b, flags=_FASTMATH_FLAGS))
_register_binary(operator.mul, lambda ir, a, b: ir.fmul(a, b, flags=_FASTMATH_FLAGS))
_register_binary(operator.truediv, lambda ir, a, b: ir.fdiv(a, b, flags=_FASTMATH_FLAGS))
_register_binary(operator.le, lambda ir, a, b: ir.uitofp(ir.fcmp_ordered("<=", a, b), a.type))
_register_binary(min, lambda ir, a, b: ir.select(ir.fcmp_ordered("<", a, b), a, b))
_register_binary(max, lambda ir, a, b: ir.select(ir.fcmp_ordered(">", a, b), a, b))
