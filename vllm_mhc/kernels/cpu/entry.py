"""The CPU kernel of our operators in torch's dispatcher, in machine code, on torch's stable C interface.

It decides nothing itself. A call that fits a pattern, which repeat.py made from a call that Python has checked and
run, is run in the same way. Any other goes to Python.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from vllm_mhc.kernels.cpu.cache import SOURCES, cached_cfunc
from vllm_mhc.kernels.cpu.foreign import c_ask, c_call, c_string, local_words, record_at, symbol, words_at
from vllm_mhc.kernels.cpu.job import JOB
from vllm_mhc.kernels.cpu.launch import launch
from vllm_mhc.kernels.cpu.simd import LANES, inline, jit

ABI_VERSION = 2 << 56 | 10 << 48  # torch 2.10's, which later releases keep
_MAX_TENSORS, _MAX_DIMS = 16, 4
_JOB_WORDS = JOB.itemsize // 8
_MESSAGE_WORDS = 256
_CPU = 0
_INT = 0xFFFFFFFF


def _record(*names: str) -> np.dtype:
    return np.dtype([(name, "i8") for name in names])


# Strings are addresses of C strings, and 0 stands for one that is not set.
OPERATOR = _record("patterns", "python_name", "arguments", "optional_bits", "returns_list")
PATTERN = _record("next", "epoch", "spec", "variables", "lead_dims", "tensors", "results", "job")
# `slot` is the word of the job that takes the address, or -1 for an argument that is None. `sizes` follow the lead.
TENSOR = _record("slot", "dtype", "item_size", "is_per_token", "dims", "first_size", "second_size")
_OPERATOR_SIZE, _TENSOR_SIZE = OPERATOR.itemsize, TENSOR.itemsize


@inline
def _same_text(first: int, second: int) -> bool:
    return first == second or (first != 0 and second != 0 and c_call("strcmp", (first, second)) & _INT == 0)


@inline
def _argument(operator: Any, stack: Any, index: int) -> int:
    """A tensor's handle, or 0 for None."""
    value = stack[index]
    return words_at(value)[0] if value and operator.optional_bits >> index & 1 else value


@inline
def _size(form: Any, lead: Any, lead_dims: int, dim: int) -> int:
    return lead[dim] if dim < lead_dims else form.first_size if dim == lead_dims else form.second_size


@jit
def _address_if_fitting(handle: int, form: Any, lead: Any, lead_dims: int) -> int:
    lead_dims *= form.is_per_token
    if (
        c_ask("aoti_torch_get_dtype", (handle,)) != form.dtype
        or c_ask("aoti_torch_get_dim", (handle,)) != lead_dims + form.dims
        or c_ask("aoti_torch_get_device_type", (handle,)) != _CPU
        or not c_ask("aoti_torch_is_contiguous", (handle,))
    ):
        return 0
    sizes = words_at(c_ask("aoti_torch_get_sizes", (handle,)))
    for dim in range(lead_dims + form.dims):
        if sizes[dim] != _size(form, lead, lead_dims, dim):
            return 0
    address = c_ask("torch_get_const_data_ptr", (handle,))  # 0 if there are no tokens
    is_freed = address == c_ask("aoti_torch_get_storage_offset", (handle,)) * form.item_size
    return 0 if is_freed else address


@jit
def _fits(operator: Any, pattern: Any, stack: Any, job: Any) -> bool:
    """Whether the call fits the pattern. If so, the job has its arguments."""
    if (
        pattern.epoch != words_at(symbol("vllm_mhc_epoch"))[0]
        or c_ask("aoti_torch_get_dim", (stack[0],)) != pattern.lead_dims + 2
        or not _same_text(c_ask("torch_string_c_str", (stack[operator.arguments],)), pattern.spec)
    ):
        return False
    for index in range(_JOB_WORDS):
        job[index] = words_at(pattern.job)[index]
    lead = words_at(c_ask("aoti_torch_get_sizes", (stack[0],)))
    for index in range(operator.arguments):
        form, handle = record_at(pattern.tensors + index * _TENSOR_SIZE, TENSOR), _argument(operator, stack, index)
        if (handle != 0) != (form.slot >= 0):
            return False
        if handle:
            job[form.slot] = _address_if_fitting(handle, form, lead, pattern.lead_dims)
            if not job[form.slot]:
                return False
    variables = words_at(pattern.variables)  # name, value, name, value and so on
    index = 0
    while variables[index]:
        if not _same_text(c_call("getenv", (variables[index],)), variables[index + 1]):
            return False
        index += 2
    return True


@inline
def _find_pattern(operator: Any, stack: Any, job: Any) -> int:
    gil = c_call("PyGILState_Ensure", ())  # so that Python changes neither the patterns nor the environment meanwhile
    os_names = words_at(symbol("vllm_mhc_os"))  # the module's dictionary, "environ", and the one that `getenv` reads
    address = operator.patterns if c_call("PyDict_GetItem", (os_names[0], os_names[1])) == os_names[2] else 0
    while address and not _fits(operator, record_at(address, PATTERN), stack, job):
        address = record_at(address, PATTERN).next
    c_call("PyGILState_Release", (gil,))
    return address


@inline
def _allocate(form: Any, lead: Any, lead_dims: int) -> int:
    sizes, strides, dims, stride = local_words(_MAX_DIMS), local_words(_MAX_DIMS), lead_dims + form.dims, 1
    for dim in range(dims - 1, -1, -1):
        words_at(sizes)[dim], words_at(strides)[dim] = _size(form, lead, lead_dims, dim), stride
        stride *= words_at(sizes)[dim]
    return c_ask("aoti_torch_empty_strided", (dims, sizes, strides, form.dtype, _CPU, 0))


@inline
def _compute(operator: Any, pattern: Any, stack: Any, job: int, results: Any) -> bool:
    """False if it must be left to Python after all."""
    lead, made = words_at(c_ask("aoti_torch_get_sizes", (stack[0],))), 0
    record_at(job, JOB).tokens = lead[0] * lead[1] if pattern.lead_dims == 2 else lead[0]
    while made < pattern.results:
        form = record_at(pattern.tensors + (operator.arguments + made) * _TENSOR_SIZE, TENSOR)
        results[made] = _allocate(form, lead, pattern.lead_dims)
        if not results[made]:
            break
        words_at(job)[form.slot] = c_ask("torch_get_const_data_ptr", (results[made],))
        made += 1
    if made == pattern.results and launch(job, False):
        return True
    for index in range(made):
        c_call("aoti_torch_delete_tensor_object", (results[index],))
    return False


@inline
def _replace_arguments(operator: Any, stack: Any, results: Any, count: int) -> None:
    """A kernel owns what is on the stack, and leaves its result there."""
    for index in range(operator.arguments):
        handle = _argument(operator, stack, index)
        if handle:
            c_call("aoti_torch_delete_tensor_object", (handle,))
            if handle != stack[index]:
                c_call("vllm_mhc_delete_optional", (stack[index],))
    c_call("torch_delete_string", (stack[operator.arguments],))
    if not operator.returns_list:
        stack[0] = results[0]
        return
    stack[0] = c_ask("torch_new_list_reserve_size", (count,))
    for index in range(count):
        c_call("torch_list_push_back", (stack[0], results[index]))


@inline
def _hand_to_python(operator: Any, stack_address: int) -> None:
    """No exception gets back through the C interface, so Python returns its message, which is thrown from here."""
    stack, message, here = words_at(stack_address), local_words(_MESSAGE_WORDS), c_string("vllm_mhc")
    if c_call("torch_call_dispatcher", (operator.python_name, c_string(""), stack_address, ABI_VERSION)) & _INT:
        c_call("aoti_torch_check", (0, here, here, 0, c_string("torch could not pass an mHC call to Python")))
    results = stack[0]
    first = c_ask("torch_list_get_item", (results, 0))
    has_failed = c_ask("aoti_torch_get_dtype", (first,)) == c_call("aoti_torch_dtype_uint8", ()) & _INT
    if has_failed or not operator.returns_list:
        c_call("torch_delete_list", (results,))
        stack[0] = first
    if has_failed:
        c_call("strncpy", (message, c_ask("torch_get_const_data_ptr", (first,)), 8 * _MESSAGE_WORDS))
        words_at(message)[_MESSAGE_WORDS - 1] = 0
        c_call("aoti_torch_delete_tensor_object", (first,))
        c_call("aoti_torch_check", (0, here, here, 0, message))


@cache
def compile_entry() -> Any:
    """A C function of an operator's number and the dispatcher's stack."""
    version = SOURCES

    def enter(number: int, stack_address: int) -> None:
        _ = version
        operator = record_at(symbol("vllm_mhc_operators") + number * _OPERATOR_SIZE, OPERATOR)
        stack, job, results = words_at(stack_address), local_words(_JOB_WORDS), words_at(local_words(_MAX_TENSORS))
        address = _find_pattern(operator, stack, words_at(job))
        if address:
            pattern = record_at(address, PATTERN)
            if _compute(operator, pattern, stack, job, results):
                _replace_arguments(operator, stack, results, pattern.results)
                return
        _hand_to_python(operator, stack_address)

    return cached_cfunc(f"entry_{LANES}", enter, types.void(types.int64, types.int64), error_model="numpy")


@cache
def compile_kernel_of(number: int) -> Any:
    """What the dispatcher calls, as it does not tell a kernel which operator it serves."""

    def kernel(stack: int, _arguments: int, _results: int) -> None:
        c_call("vllm_mhc_enter", (number, stack))

    return cached_cfunc(f"operator_{number}", kernel, types.void(types.int64, types.int64, types.int64))
