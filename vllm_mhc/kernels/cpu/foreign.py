"""Calling C from Numba, with every argument and result a 64-bit word."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_mhc.kernels.cpu.simd import call, emit, on_stack

_WORD = ir.IntType(64)


@intrinsic(prefer_literal=True)
def c_call(_context: Any, name: Any, arguments: Any) -> Any:
    """`name(*arguments)`. Only the low half is valid of a result that C declares as `int`."""

    def build(builder: Any, _name: Any, values: Any) -> Any:
        return call(builder, name.literal_value, _WORD, *cgutils.unpack_tuple(builder, values))

    return emit(types.int64(name, types.UniTuple(types.int64, len(arguments))), build)


@intrinsic(prefer_literal=True)
def c_ask(_context: Any, name: Any, arguments: Any) -> Any:
    """What `name(*arguments, &answer)` writes to its last argument, or 0 if it fails and writes nothing."""

    def build(builder: Any, _name: Any, values: Any) -> Any:
        answer = on_stack(builder, _WORD, 1)
        builder.store(_WORD(0), answer)
        pointer = builder.ptrtoint(answer, _WORD)
        call(builder, name.literal_value, _WORD, *cgutils.unpack_tuple(builder, values), pointer)
        return builder.load(answer)

    return emit(types.int64(name, types.UniTuple(types.int64, len(arguments))), build)


@intrinsic
def call_address(_context: Any, _function: Any, _argument: Any) -> Any:
    def build(builder: Any, function: Any, argument: Any) -> None:
        builder.call(builder.inttoptr(function, ir.FunctionType(ir.VoidType(), [_WORD]).as_pointer()), [argument])

    return emit(types.void(types.int64, types.int64), build)


@intrinsic(prefer_literal=True)
def symbol(_context: Any, name: Any) -> Any:
    """The address that `llvmlite.binding.add_symbol` gave this name. It may differ from the one at compile time."""

    def build(builder: Any, _name: Any) -> Any:
        module, text = builder.module, name.literal_value
        return builder.ptrtoint(module.globals.get(text) or ir.GlobalVariable(module, _WORD, text), _WORD)

    return emit(types.int64(name), build)


@intrinsic(prefer_literal=True)
def c_string(_context: Any, text: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        return builder.ptrtoint(context.insert_const_string(builder.module, text.literal_value), _WORD)

    return types.int64(text), generate


@intrinsic(prefer_literal=True)
def local_words(_context: Any, count: Any) -> Any:
    """The address of so many words on the stack."""
    size = count.literal_value
    return emit(types.int64(count), lambda builder, _: builder.ptrtoint(on_stack(builder, _WORD, size), _WORD))


@intrinsic
def words_at(_context: Any, _address: Any) -> Any:
    return emit(
        types.CPointer(types.int64)(types.int64), lambda builder, address: builder.inttoptr(address, _WORD.as_pointer())
    )


@intrinsic
def record_at(_context: Any, _address: Any, dtype: Any) -> Any:
    """A NumPy record that lives at this address."""
    byte = ir.IntType(8)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.inttoptr(arguments[0], byte.as_pointer())
        return builder.bitcast(address, context.get_value_type(signature.return_type))

    return dtype.dtype(types.int64, dtype), generate
