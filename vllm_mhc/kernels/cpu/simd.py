"""Portable fp32 vectors for Numba, on LLVM's generic vector instructions.

Numba's own vectoriser needs fast-math to touch a sum, and then picks the order itself. Spelling the vectors out
fixes the order, so a token's bits cannot depend on its batch.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr,
    models,
    register_model,
    type_callable,
)

FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx2" in FEATURES else 4
ROUNDS_BF16 = "+avx512bf16" in FEATURES
REGISTERS = 32 if "+avx512f" in FEATURES or "+neon" in FEATURES else 16

FLOAT, INT = ir.FloatType(), ir.IntType(32)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)

jit = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inline = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
# For a function with one caller. LLVM optimises a callee again with each caller above it, and this spares a level.
pasted = njit(error_model="numpy", inline="always")


class Vector(types.Type):
    """LANES floats."""


class Fixed(types.Type):
    """An integer that is part of its type, so that loops over `.value` unroll into registers."""

    def __init__(self, value: int) -> None:
        self.value = value
        super().__init__(f"Fixed({value})")


vector = Vector("vector")
register_model(Vector)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, FLOATS))
register_model(Fixed)(models.OpaqueModel)


@infer_getattr
class _FixedAttributes(AttributeTemplate):
    key = Fixed

    def resolve_value(self, _number: Fixed) -> Any:
        return types.int64


lower_getattr(Fixed, "value")(lambda context, _builder, number, _: context.get_constant(types.int64, number.value))


def emit(signature: Any, build: Callable[..., Any]) -> Any:
    """An intrinsic's signature and code generator, from `build(builder, *arguments)`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        result = build(builder, *arguments)
        return context.get_dummy_value() if result is None else result

    return signature, generate


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT, len(lanes))(lanes))


def broadcast(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT(0))
    return shuffle(builder, single, single, [0] * lanes)


def fold(builder: Any, values: Any, lanes: int) -> Any:
    """Add the upper half to the lower until so many lanes are left."""
    while (half := values.type.count // 2) >= lanes:
        low, high = (shuffle(builder, values, values, list(range(start, start + half))) for start in (0, half))
        values = builder.fadd(low, high)
    return values


@intrinsic(prefer_literal=True)
def fixed(_context: Any, value: Any) -> Any:
    return emit(Fixed(value.literal_value)(value), lambda builder, _: None)


def on_stack(builder: Any, element: Any, count: int) -> Any:
    """Not initialised. LLVM keeps the array in registers when every index is a constant."""
    with builder.goto_entry_block():
        array = builder.alloca(ir.ArrayType(element, count))
    return builder.bitcast(array, element.as_pointer())


@intrinsic(prefer_literal=True)
def local_vectors(_context: Any, count: Any) -> Any:
    return emit(types.CPointer(vector)(count), lambda builder, _: on_stack(builder, FLOATS, count.literal_value))


@intrinsic(prefer_literal=True)
def local_floats(_context: Any, count: Any) -> Any:
    return emit(types.CPointer(types.float32)(count), lambda builder, _: on_stack(builder, FLOAT, count.literal_value))


@intrinsic
def splat(_context: Any, _value: Any) -> Any:
    return emit(vector(types.float32), broadcast)


@intrinsic
def fma(_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""
    return emit(vector(a, b, c), lambda builder, *abc: call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *abc))


@intrinsic
def sqrt(_context: Any, value: Any) -> Any:
    return emit(vector(value), lambda builder, v: call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, v))


@intrinsic
def at_least(_context: Any, value: Any, bound: Any) -> Any:
    """NaN in `value` stays."""
    return emit(vector(value, bound), lambda builder, v, b: builder.select(builder.fcmp_ordered("<", v, b), b, v))


@intrinsic
def at_most(_context: Any, value: Any, bound: Any) -> Any:
    return emit(vector(value, bound), lambda builder, v, b: builder.select(builder.fcmp_ordered(">", v, b), b, v))


@intrinsic
def is_equal(_context: Any, a: Any, b: Any) -> Any:
    """1 in the lanes where they are, and 0 in the others."""
    return emit(vector(a, b), lambda builder, *ab: builder.uitofp(builder.fcmp_ordered("==", *ab), FLOATS))


@intrinsic
def total(_context: Any, value: Any) -> Any:
    """The sum of the lanes, in a fixed order."""
    return emit(types.float32(value), lambda builder, v: builder.extract_element(fold(builder, v, 1), INT(0)))


@intrinsic
def _shift_into_exponent(_context: Any, value: Any) -> Any:
    def build(builder: Any, v: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(v, INTS), INTS([23] * LANES)), FLOATS)

    return emit(vector(value), build)


def _define_operator(python_operator: Callable[..., Any], instruction: str) -> None:
    type_callable(python_operator)(lambda _context: lambda a, b: vector if a == b == vector else None)
    lower_builtin(python_operator, vector, vector)(
        lambda _context, builder, _signature, operands: getattr(builder, instruction)(*operands)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer, plus the exponent's bias, in the low bits


@jit
def exp(x: Any) -> Any:
    """e**x = 2**k * e**r with |r| <= ln(2) / 2, where eight Taylor terms reach fp32's precision.

    2**k is applied in two halves, so that the result underflows and overflows just where torch's does.
    """
    x = at_most(at_least(x, splat(-174.0)), splat(176.0))
    rounder = splat(_ROUNDER)
    k = fma(x, splat(1.4426950408889634), rounder) - rounder
    r = fma(k, splat(2.1219444005469057e-4), fma(k, splat(-0.693359375), x))  # ln(2) in two parts
    series = splat(1.0)
    for term in range(7, 0, -1):
        series = fma(series, r * splat(1.0 / term), splat(1.0))
    first_half = fma(k, splat(0.5), rounder)
    second_half = k - (first_half - rounder) + rounder
    return series * _shift_into_exponent(first_half) * _shift_into_exponent(second_half)
