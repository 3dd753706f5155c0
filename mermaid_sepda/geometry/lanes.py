"""Four floats in one SIMD register, as a type for compiled loops. Numba does not vectorise straight-line code.

Lanes add, subtract and multiply like numbers, and `lanes[k]` is one of them.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 4
FLAGS = ["contract", "nsz"]


def compiled(function: Callable[..., Any]) -> Any:
    """Keeps the machine code on disk, if there is a folder to write to. In a container there may be none."""
    loop = numba.njit(nogil=True, error_model="numpy", fastmath=set(FLAGS))(function)
    with contextlib.suppress(RuntimeError):
        loop.enable_caching()
    return loop


inlined = numba.njit(error_model="numpy", fastmath=set(FLAGS), forceinline=True)


class Lanes(numba.types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), WIDTH))


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = signature.args[0]
    data = context.make_array(array)(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), context.get_value_type(Lanes(array.dtype)).as_pointer())


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """array[at : at + 4] of a contiguous array, as if it were flat."""
    return Lanes(array.dtype)(array, numba.int64), lambda *call: call[1].load(_address(*call), align=4)


@intrinsic
def store(_: Any, array: Any, at: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=4)

    return numba.void(array, numba.int64, lanes), generate


def _as_lanes(context: Any, builder: Any, kind: Lanes, given: Any, value: Any) -> Any:
    if isinstance(given, Lanes):
        return value
    number, first = context.cast(builder, value, given, kind.dtype), ir.IntType(32)(0)
    one = builder.insert_element(ir.Constant(context.get_value_type(kind), None), number, first)
    return builder.shuffle_vector(one, one, ir.Constant(ir.VectorType(first.type, WIDTH), None))


def _binary(emit: Callable[..., Any]) -> Any:
    """An operation on lanes, and on other lanes or a number for all of them."""

    @intrinsic
    def operation(_: Any, lanes: Any, other: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(builder, values[0], _as_lanes(context, builder, lanes, other, values[1]))

        return lanes(lanes, other), generate

    return operation


def _overload(symbol: Any, operation: Any) -> None:
    overload(symbol, jit_options={"forceinline": True})(
        lambda lanes, other: (lambda lanes, other: operation(lanes, other)) if isinstance(lanes, Lanes) else None
    )


@intrinsic
def _lane(_: Any, lanes: Any, index: Any) -> Any:
    return lanes.dtype(lanes, numba.int64), lambda context, builder, signature, values: builder.extract_element(*values)


@intrinsic
def sums(_: Any, first: Any, second: Any, third: Any) -> Any:
    """The sum over the lanes of each argument, in a lane each. The last is in the fourth too."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def pairs(a: Any, b: Any) -> Any:
            masks = (ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), [k, k + 2, k + 4, k + 6]) for k in (0, 1))
            return builder.fadd(*(builder.shuffle_vector(a, b, mask) for mask in masks))

        return pairs(pairs(values[0], values[1]), pairs(values[2], values[2]))

    return first(first, second, third), generate


_overload(operator.add, _binary(lambda builder, a, b: builder.fadd(a, b, flags=FLAGS)))
_overload(operator.sub, _binary(lambda builder, a, b: builder.fsub(a, b, flags=FLAGS)))
_overload(operator.mul, _binary(lambda builder, a, b: builder.fmul(a, b, flags=FLAGS)))
_overload(operator.getitem, _lane)
