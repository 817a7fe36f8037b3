"""Moving vectors to and from tensors of bf16, fp16 or fp32, through raw pointers.

`count` is None for a whole vector, or the number of elements left at the end of a row.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from vllm_mhc.kernels.cpu.simd import (
    FLOAT,
    FLOATS,
    INT,
    INTS,
    LANES,
    ROUNDS_BF16,
    broadcast,
    call,
    emit,
    fold,
    shuffle,
    vector,
)

# Numba has no 16-bit floats on a CPU, so two integer types stand for them.
BFLOAT16, FLOAT16, FLOAT32 = types.uint16, types.int16, types.float32
PACKED = types.Integer("packed16", 16, signed=True)  # the integers of a packed phi
_ELEMENTS = {"bfloat16": BFLOAT16, "float16": FLOAT16, "float32": FLOAT32, "packed": PACKED}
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
    if count is not None and isinstance(count.type, ir.IntType):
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
    if ROUNDS_BF16:  # the instruction keeps any NaN
        return values
    nan = FLOAT(math.nan) if values.type == FLOAT else FLOATS([math.nan] * LANES)
    return builder.select(builder.fcmp_unordered("uno", values, values), nan, values)


def _round_to_bfloat16(builder: Any, even: Any, odd: Any) -> Any:
    """Two vectors, interleaved."""
    shorts = ir.VectorType(_SHORT, PAIR)
    if ROUNDS_BF16:
        values = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", shorts, odd, even)
        return shuffle(builder, values, values, [lane // 2 + LANES * (lane % 2) for lane in range(PAIR)])
    low = builder.bitcast(builder.lshr(_round_to_upper_half(builder, even), _ints(16)), shorts)
    high = builder.bitcast(_round_to_upper_half(builder, odd), shorts)
    return shuffle(builder, low, high, [lane + PAIR * (lane % 2) for lane in range(PAIR)])


@intrinsic
def plain_nan(_context: Any, value: Any) -> Any:
    """Replaces any NaN with the default one. Do this to fp32 inputs on their way to a bf16 store."""
    return emit(types.float32(types.float32), _plain_nan)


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
def is_packed(_context: Any, pointer: Any) -> Any:
    return emit(types.boolean(pointer), lambda _builder, _: ir.IntType(1)(pointer.dtype == PACKED))


@intrinsic
def item_size(_context: Any, pointer: Any) -> Any:
    return emit(types.int64(pointer), lambda _builder, _: ir.IntType(64)(pointer.dtype.bitwidth // 8))


def _define_prefetch(is_for_writing: bool) -> Any:
    """Start loading a cache line into L1. Any address is safe."""

    def build(builder: Any, start: Any, index: Any) -> None:
        address = builder.bitcast(builder.gep(start, [index]), ir.IntType(8).as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT(int(is_for_writing)), INT(3), INT(1))

    return intrinsic(lambda _context, pointer, _index: emit(types.void(pointer, types.int64), build))


prefetch, prefetch_to_write = _define_prefetch(False), _define_prefetch(True)


@intrinsic
def load(_context: Any, pointer: Any, _index: Any, count: Any) -> Any:
    """Of a packed phi, every second integer, each as the upper half of a 32-bit one. That is one instruction."""

    def build(builder: Any, start: Any, index: Any, left: Any) -> Any:
        if pointer.dtype == PACKED:
            address = builder.bitcast(builder.gep(start, [builder.sub(index, index.type(1))]), INTS.as_pointer())
            return builder.sitofp(builder.load(address, align=1), FLOATS)
        return _widen(builder, pointer.dtype, _read(builder, pointer.dtype, start, index, left, LANES))

    return emit(vector(pointer, types.int64, count), build)


@intrinsic
def store_totals(_context: Any, pointer: Any, _index: Any, vectors: Any) -> Any:
    """The sum of the lanes of each of four vectors, in a fixed order."""

    def add_neighbours(builder: Any, first: Any, second: Any, step: int) -> Any:
        """Within each group of four lanes, which is where shuffles are cheap."""
        picks = (0, LANES, 1, LANES + 1) if step == 1 else (0, 1, LANES, LANES + 1)
        low, high = ([group + pick + shift for group in range(0, LANES, 4) for pick in picks] for shift in (0, 2))
        return builder.fadd(shuffle(builder, first, second, low), shuffle(builder, first, second, high))

    def build(builder: Any, start: Any, index: Any, source: Any) -> None:
        a, b, c, d = (builder.load(builder.gep(source, [INT(k)])) for k in range(4))
        sums = add_neighbours(builder, add_neighbours(builder, a, b, 1), add_neighbours(builder, c, d, 1), 2)
        _write(builder, start, index, None, fold(builder, sums, 4))

    return emit(types.void(pointer, types.int64, vectors), build)


@intrinsic
def store(_context: Any, pointer: Any, _index: Any, value: Any) -> Any:
    """One whole vector, to fp32."""

    def build(builder: Any, start: Any, index: Any, v: Any) -> None:
        builder.store(v, builder.bitcast(builder.gep(start, [index]), FLOATS.as_pointer()), align=4)

    return emit(types.void(pointer, types.int64, value), build)


@intrinsic
def store_rounded(_context: Any, pointer: Any, _index: Any, count: Any, value: Any) -> Any:
    """One vector, to any dtype, in the order in which `load` gives it."""

    def build(builder: Any, start: Any, index: Any, left: Any, values: Any) -> None:
        shorts = ir.VectorType(_SHORT, LANES)
        if pointer.dtype == FLOAT16:
            values = builder.bitcast(builder.fptrunc(values, ir.VectorType(ir.HalfType(), LANES)), shorts)
        elif pointer.dtype == BFLOAT16 and ROUNDS_BF16:
            values = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", shorts, values)
        elif pointer.dtype == BFLOAT16:
            rounded = _round_to_upper_half(builder, _plain_nan(builder, values))
            values = builder.trunc(builder.lshr(rounded, _ints(16)), shorts)
        _write(builder, start, index, left, values)

    return emit(types.void(pointer, types.int64, count, value), build)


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
            values = _round_to_bfloat16(builder, a, b)
        else:
            values = shuffle(builder, a, b, list(range(PAIR)))
        if pointer.dtype == FLOAT16:
            values = builder.bitcast(builder.fptrunc(values, ir.VectorType(ir.HalfType(), PAIR)), shorts)
        _write(builder, start, index, left, values)

    return emit(types.void(pointer, types.int64, count, first, second), build)
