"""Bare pointers in Numba code, for loops over many tiny vectors, where an array's shape and strides cost too much."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from modeling_tattention.kernels.lanes import FLOATS, lanes


@intrinsic
def numbers_of(_: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic
def lanes_of(_: Any, array: Any) -> Any:
    """The float32 array must start at a multiple of 64 bytes, as a new tensor does."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(context.make_array(array)(context, builder, values[0]).data, FLOATS.as_pointer())

    return types.CPointer(lanes)(array), generate


@intrinsic
def on_stack(_: Any, count: Any) -> Any:
    """Room for so many lanes, until the caller returns. If the count is a constant, they can stay in registers."""
    return types.CPointer(lanes)(types.int64), lambda _, builder, __, values: builder.alloca(FLOATS, values[0])


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Any:
    return pointer(pointer, types.int64), lambda _, builder, __, values: builder.gep(values[0], [values[1]])
