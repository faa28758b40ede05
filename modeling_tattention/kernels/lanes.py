"""Sixteen float32 numbers as one value in Numba code, with +, -, *, / and abs. A plain number stands for sixteen.

LLVM maps them onto whatever vector registers the processor has. Numba's own vectoriser gives up, without a word, on
loops with inner loops, many arrays or an exponential, and needs `fastmath`, which assumes that there is no NaN.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
INTEGER, FLOAT = ir.IntType(32), ir.FloatType()
INTEGERS, FLOATS, HALVES = (ir.VectorType(element, LANES) for element in (INTEGER, FLOAT, ir.IntType(16)))
FUSED = ("contract",)  # a product and a sum may become one instruction; nothing else is assumed


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, FLOATS)


lanes = Lanes()


def _repeated(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, INTEGER(0))
    return builder.shuffle_vector(vector, vector, INTEGERS(None))


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    """`emit(builder, *vectors)`, as Numba's code generator for arguments that are lanes or numbers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = (
            value if kind == lanes else _repeated(builder, context.cast(builder, value, kind, types.float32))
            for kind, value in zip(signature.args, values, strict=True)
        )
        return emit(builder, *vectors)

    return generate


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)


def _define_arithmetic(instruction: str, *operations: Any) -> None:
    generate = _lowering(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=FUSED))
    for operation in operations:
        type_callable(operation)(lambda _: lambda a, b: lanes if lanes in (a, b) else None)
        for pair in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
            lower_builtin(operation, *pair)(generate)


def _define_unary(operation: Any, emit: Callable[..., Any]) -> None:
    type_callable(operation)(lambda _: lambda a: lanes if a == lanes else None)
    lower_builtin(operation, Lanes)(_lowering(emit))


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv)
_define_unary(operator.neg, lambda builder, a: builder.fneg(a))
_define_unary(abs, lambda builder, a: _call(builder, "fabs.v16f32", FLOATS, a))


@intrinsic
def full(_: Any, number: Any) -> Any:
    return lanes(number), _lowering(lambda builder, a: a)


@intrinsic(prefer_literal=True)
def slots(_: Any, count: Any) -> Any:
    """Room for a constant number of lanes, to be indexed. Where loops over them unroll, they become registers."""
    return types.CPointer(lanes)(count), lambda _, builder, *__: cgutils.alloca_once(
        builder, FLOATS, count.literal_value
    )


@intrinsic
def nearest(_: Any, x: Any) -> Any:
    """The nearest whole number."""
    return lanes(x), _lowering(lambda builder, a: _call(builder, "rint.v16f32", FLOATS, a))


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` where a < b, and `otherwise` elsewhere, which includes NaN."""
    emit = _lowering(lambda builder, a, b, *options: builder.select(builder.fcmp_ordered("<", a, b), *options))
    return lanes(a, b, then, otherwise), emit


@intrinsic
def power_of_two(_: Any, exponent: Any) -> Any:
    """For whole exponents from -126 to 127."""

    def emit(builder: Any, a: Any) -> Any:  # the sum's low bits are the biased exponent
        bits = builder.bitcast(builder.fadd(a, FLOATS([2.0**23 + 127] * LANES)), INTEGERS)
        return builder.bitcast(builder.shl(bits, INTEGERS([23] * LANES)), FLOATS)

    return lanes(exponent), _lowering(emit)


def _folded(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for distance in (8, 4, 2, 1):
        partners = INTEGERS([lane ^ distance for lane in range(LANES)])
        vector = combine(vector, builder.shuffle_vector(vector, vector, partners))
    return builder.extract_element(vector, INTEGER(0))


@intrinsic
def total(_: Any, x: Any) -> Any:
    return types.float32(x), _lowering(lambda builder, a: _folded(builder, a, builder.fadd))


@intrinsic
def largest(_: Any, x: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        return _folded(builder, vector, lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))

    return types.float32(x), _lowering(emit)


def _leading(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTEGERS(list(range(LANES))), _repeated(builder, builder.trunc(count, INTEGER)))


@intrinsic
def first(_: Any, count: Any, x: Any, fill: Any) -> Any:
    """The first `count` lanes of `x`, and then those of `fill`."""
    return lanes(types.int64, x, lanes), lambda _, builder, __, v: builder.select(_leading(builder, v[0]), v[1], v[2])


def _place(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any]:
    """For the arguments (array, index, ...): the address of the lanes, and their type in memory."""
    array, index = signature.args[:2]
    parts = zip(index, cgutils.unpack_tuple(builder, values[1]), strict=True)
    indices = [context.cast(builder, value, kind, types.intp) for kind, value in parts]
    address = cgutils.get_item_pointer(
        context, builder, array, context.make_array(array)(context, builder, values[0]), indices
    )
    stored = {types.float32: FLOATS, types.uint16: HALVES}[array.dtype]
    return builder.bitcast(address, stored.as_pointer()), stored


def _is_whole(builder: Any, count: Any) -> Any:
    return builder.icmp_signed(">=", count, count.type(LANES))


def _masked(action: str, stored: Any) -> str:
    return f"masked.{action}.v16{'f32' if stored == FLOATS else 'i16'}.p0"


@intrinsic
def load(_: Any, array: Any, index: Any, count: Any) -> Any:
    """The numbers from array[index] on, as float32. If `count` is below 16, no more are read, and the rest are 0."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, stored = _place(context, builder, signature, values)
        slot = cgutils.alloca_once(builder, stored)
        with builder.if_else(_is_whole(builder, values[2]), likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(address, align=2), slot)
            with partial:
                arguments = address, INTEGER(2), _leading(builder, values[2]), stored(None)
                builder.store(_call(builder, _masked("load", stored), stored, *arguments), slot)
        if stored == FLOATS:
            return builder.load(slot)
        return builder.bitcast(builder.shl(builder.zext(builder.load(slot), INTEGERS), INTEGERS([16] * LANES)), FLOATS)

    return lanes(array, index, types.int64), generate


@intrinsic
def store(_: Any, array: Any, index: Any, count: Any, x: Any) -> Any:
    """Writes the first `count` lanes of `x`, or all, from array[index] on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, stored = _place(context, builder, signature, values)
        vector = values[3] if stored == FLOATS else _as_bfloat16(builder, values[3])
        with builder.if_else(_is_whole(builder, values[2]), likely=True) as (whole, partial):
            with whole:
                builder.store(vector, address, align=2)
            with partial:
                arguments = vector, address, INTEGER(2), _leading(builder, values[2])
                _call(builder, _masked("store", stored), ir.VoidType(), *arguments)

    return types.void(array, index, types.int64, lanes), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Asks for array[index] to be brought into the second-level cache. It may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, _ = _place(context, builder, signature, values)
        _call(builder, "prefetch.p0", ir.VoidType(), address, INTEGER(0), INTEGER(2), INTEGER(1))

    return types.void(array, index), generate


def _as_bfloat16(builder: Any, vector: Any) -> Any:
    """Rounded to the nearest, and ties to even, as torch does."""
    bits, (one, sixteen, half, nan) = (
        builder.bitcast(vector, INTEGERS),
        (INTEGERS([n] * LANES) for n in (1, 16, 0x7FFF, 0x7FC0)),
    )
    rounded = builder.lshr(
        builder.add(bits, builder.add(half, builder.and_(builder.lshr(bits, sixteen), one))), sixteen
    )
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", vector, vector), nan, rounded), HALVES)
