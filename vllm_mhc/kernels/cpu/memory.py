"""Moving vectors to and from tensors of bf16, fp16 or fp32, through raw pointers.

`count` is None for a whole vector, or the number of elements left at the end of a row.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from vllm_mhc.kernels.cpu.simd import FLOAT, FLOATS, INT, INTS, LANES, broadcast, call, emit, shuffle, vector

# Numba has no 16-bit floats on a CPU, so two integer types stand for them.
BFLOAT16, FLOAT16, FLOAT32 = types.uint16, types.int16, types.float32
_ELEMENTS = {"bfloat16": BFLOAT16, "float16": FLOAT16, "float32": FLOAT32}
_SHORT = ir.IntType(16)
PAIR = 2 * LANES


def _ints(value: int, lanes: int = LANES) -> Any:
    return ir.VectorType(INT, lanes)([value] * lanes)


def _masked(builder: Any, action: str, block: Any, result: Any, before: list[Any], count: Any, after: list[Any]) -> Any:
    lanes = ir.VectorType(INT, block.count)(list(range(block.count)))
    mask = builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, INT), block.count))
    name = f"llvm.masked.{action}.v{block.count}{'f32' if block.element == FLOAT else 'i16'}.p0"
    return call(builder, name, result, *before, INT(1), mask, *after)


def _read(builder: Any, element: Any, pointer: Any, index: Any, count: Any, lanes: int) -> Any:
    block = ir.VectorType(FLOAT if element == FLOAT32 else _SHORT, lanes)
    address = builder.bitcast(builder.gep(pointer, [index]), block.as_pointer())
    if isinstance(count.type, ir.IntType):
        return _masked(builder, "load", block, block, [address], count, [block(None)])
    return builder.load(address, align=1)


def _write(builder: Any, pointer: Any, index: Any, count: Any, values: Any) -> None:
    address = builder.bitcast(builder.gep(pointer, [index]), values.type.as_pointer())
    if isinstance(count.type, ir.IntType):
        _masked(builder, "store", values.type, ir.VoidType(), [values, address], count, [])
    else:
        builder.store(values, address, align=1)


def _widen(builder: Any, element: Any, values: Any) -> Any:
    lanes = values.type.count
    floats = ir.VectorType(FLOAT, lanes)
    if element == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(values, ir.VectorType(INT, lanes)), _ints(16, lanes)), floats)
    if element == FLOAT16:
        return builder.fpext(builder.bitcast(values, ir.VectorType(ir.HalfType(), lanes)), floats)
    return values


def _round_to_upper_half(builder: Any, values: Any) -> Any:
    """To nearest even. A NaN survives only if its low 16 bits are clear, as they are in `plain_nan`'s."""
    bits = builder.bitcast(values, INTS)
    is_odd = builder.and_(builder.lshr(bits, _ints(16)), _ints(1))
    return builder.add(builder.add(bits, _ints(0x7FFF)), is_odd)


def _plain_nan(builder: Any, values: Any) -> Any:
    return builder.select(builder.fcmp_unordered("uno", values, values), FLOATS([float("nan")] * LANES), values)


@intrinsic
def plain_nan(_context: Any, value: Any) -> Any:
    """Replaces any NaN with the default one. Do this to fp32 inputs on their way to a bf16 store."""
    return emit(vector(value), _plain_nan)


@intrinsic(prefer_literal=True)
def pointer_to(_context: Any, dtype: Any, _address: Any) -> Any:
    element = _ELEMENTS[dtype.literal_value]
    target = (FLOAT if element == FLOAT32 else _SHORT).as_pointer()
    return emit(types.CPointer(element)(dtype, types.int64), lambda builder, _, at: builder.inttoptr(at, target))


@intrinsic
def pointer_like(_context: Any, pointer: Any, _address: Any) -> Any:
    return emit(pointer(pointer, types.int64), lambda builder, like, at: builder.inttoptr(at, like.type))


@intrinsic
def advance(_context: Any, pointer: Any, _elements: Any) -> Any:
    return emit(pointer(pointer, types.int64), lambda builder, start, elements: builder.gep(start, [elements]))


@intrinsic
def prefetch(_context: Any, pointer: Any, _index: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def build(builder: Any, start: Any, index: Any) -> None:
        address = builder.bitcast(builder.gep(start, [index]), ir.IntType(8).as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT(0), INT(2), INT(1))

    return emit(types.void(pointer, types.int64), build)


@intrinsic
def load(_context: Any, pointer: Any, _index: Any, count: Any) -> Any:
    def build(builder: Any, start: Any, index: Any, left: Any) -> Any:
        return _widen(builder, pointer.dtype, _read(builder, pointer.dtype, start, index, left, LANES))

    return emit(vector(pointer, types.int64, count), build)


@intrinsic
def store(_context: Any, pointer: Any, _index: Any, value: Any) -> Any:
    """One whole vector, to fp32."""

    def build(builder: Any, start: Any, index: Any, v: Any) -> None:
        builder.store(v, builder.bitcast(builder.gep(start, [index]), FLOATS.as_pointer()), align=4)

    return emit(types.void(pointer, types.int64, value), build)


@intrinsic
def load_pair(_context: Any, pointer: Any, _index: Any, count: Any, like: Any) -> Any:
    """PAIR elements as two vectors, in the order that `store_pair` takes for the pointer `like`.

    For bf16 that is the even elements, then the odd ones, which a shift and a mask pull apart.
    """

    def build(builder: Any, start: Any, index: Any, left: Any, _like: Any) -> Any:
        values, lanes = _read(builder, pointer.dtype, start, index, left, PAIR), list(range(PAIR))
        if pointer.dtype == BFLOAT16:
            bits = builder.bitcast(values, INTS)
            halves = [builder.shl(bits, _ints(16)), builder.and_(bits, _ints(-0x10000))]
        elif like.dtype == BFLOAT16:
            halves = [_plain_nan(builder, shuffle(builder, values, values, lanes[odd::2])) for odd in (0, 1)]
        else:
            values = _widen(builder, pointer.dtype, values)
            halves = [shuffle(builder, values, values, half) for half in (lanes[:LANES], lanes[LANES:])]
        pair = ir.ArrayType(FLOATS, 2)(None)
        for position, half in enumerate(halves):
            pair = builder.insert_value(pair, builder.bitcast(half, FLOATS), position)
        return pair

    return emit(types.UniTuple(vector, 2)(pointer, types.int64, count, like), build)


@intrinsic
def store_pair(_context: Any, pointer: Any, _index: Any, count: Any, first: Any, second: Any) -> Any:
    def build(builder: Any, start: Any, index: Any, left: Any, a: Any, b: Any) -> None:
        shorts = ir.VectorType(_SHORT, PAIR)
        if pointer.dtype == BFLOAT16:
            even = builder.bitcast(builder.lshr(_round_to_upper_half(builder, a), _ints(16)), shorts)
            odd = builder.bitcast(_round_to_upper_half(builder, b), shorts)
            values = shuffle(builder, even, odd, [lane + PAIR * (lane % 2) for lane in range(PAIR)])
        else:
            values = shuffle(builder, a, b, list(range(PAIR)))
        if pointer.dtype == FLOAT16:
            values = builder.bitcast(builder.fptrunc(values, ir.VectorType(ir.HalfType(), PAIR)), shorts)
        _write(builder, start, index, left, values)

    return emit(types.void(pointer, types.int64, count, first, second), build)
