"""Teaches entry.py the calls that it may run without Python, which would take as long as a token's arithmetic."""

import ctypes
import os
import threading
from typing import Any

import numpy as np
from llvmlite.binding import add_symbol
from torch import Tensor

from vllm_mhc.kernels import library, selection
from vllm_mhc.kernels.backend import Arguments, Backend
from vllm_mhc.kernels.cpu import entry
from vllm_mhc.kernels.cpu.job import WORDS
from vllm_mhc.kernels.cpu.launch import TORCH, link
from vllm_mhc.kernels.operator import LIBRARY, Operator
from vllm_mhc.kernels.validation import OPTIONAL, PER_TOKEN

_FUNCTIONS = """
    aoti_torch_check aoti_torch_delete_tensor_object aoti_torch_dtype_uint8 aoti_torch_empty_strided
    aoti_torch_get_device_type aoti_torch_get_dim aoti_torch_get_dtype aoti_torch_get_sizes
    aoti_torch_get_storage_offset aoti_torch_is_contiguous torch_call_dispatcher torch_delete_list torch_delete_string
    torch_get_const_data_ptr torch_list_get_item torch_list_push_back torch_new_list_reserve_size torch_string_c_str
"""
_OPERATORS = (library.post, library.pre, library.post_pre, library.head)

_operators = np.zeros(len(_OPERATORS), entry.OPERATOR)
_patterns: dict[tuple[Any, ...], np.ndarray] = {}
_memory: list[np.ndarray] = []  # that the records point to. It grows only with the kinds of call
_lock = threading.Lock()
_OS = (vars(os), "environ", os.environ if isinstance(os.environ, type(os.environb)) else None)  # mocks replace it


def _address(array: np.ndarray) -> int:
    _memory.append(array)
    return array.ctypes.data


def _text(text: str | None) -> int:
    return 0 if text is None else _address(np.frombuffer(os.fsencode(text) + b"\0", "u1"))


def _link_entry() -> None:
    for name in _FUNCTIONS.split():
        link(name)
    has_deleter = hasattr(TORCH, "torch_delete_stable_ivalue")  # before torch 2.13, extensions used C++'s `delete`
    link("torch_delete_stable_ivalue" if has_deleter else "_ZdlPv", "vllm_mhc_delete_optional")
    add_symbol("vllm_mhc_epoch", ctypes.addressof(selection.epoch))
    add_symbol("vllm_mhc_operators", _operators.ctypes.data)
    add_symbol("vllm_mhc_os", _address(np.array([id(thing) for thing in _OS], "i8")))
    add_symbol("vllm_mhc_enter", entry.compile_entry().address)


def _register(operator: Operator, number: int) -> None:
    kernel = ctypes.c_void_p(entry.compile_kernel_of(number).address)
    optional_bits = sum((name in OPTIONAL) << index for index, name in enumerate(operator.names))
    _operators[number] = (0, _text(operator.define_twin()), len(operator.names), optional_bits, operator.returns_list)
    handle = ctypes.c_void_p()
    failed = TORCH.aoti_torch_library_init_impl(LIBRARY.ns.encode(), b"CPU", b"vllm_mhc", 0, ctypes.byref(handle))
    if failed or TORCH.torch_library_impl(handle, operator.name.encode(), kernel, ctypes.c_uint64(entry.ABI_VERSION)):
        raise RuntimeError(f"torch refused the CPU kernel of {operator.op}")


def install() -> None:
    """Make entry.py the CPU kernel of every operator, once."""
    with _lock:
        if not _operators[-1]["python_name"]:
            _link_entry()
            for number, operator in enumerate(_OPERATORS):
                _register(operator, number)


def _form(name: str, tensor: Tensor | None, is_per_token: bool, lead_dims: int) -> tuple[int, ...]:
    """As entry.TENSOR."""
    if tensor is None:
        return (-1, 0, 0, 0, 0, 0, 0)
    dtype = TORCH[f"aoti_torch_dtype_{str(tensor.dtype).removeprefix('torch.')}"]()
    sizes = tensor.shape[lead_dims * is_per_token :]
    return (WORDS.index(name), dtype, tensor.itemsize, is_per_token, len(sizes), sizes[0], sizes[-1])


def learn(
    backend: Backend, operator: Operator, arguments: Arguments, results: dict[str, Tensor], job: np.ndarray
) -> None:
    """From now on, run `job` for any call that differs from this one only in its tokens and its values."""
    problem, number = backend.problem, _OPERATORS.index(operator)
    epoch, variables = selection.epoch.value, tuple((name, os.environ.get(name)) for name in selection.VARIABLES)
    choice = selection.choose(problem.device, problem.dtype, problem.streams, problem.hidden, problem.spec.key)
    if epoch >= selection.OVERRIDDEN or choice.backend is not backend or os.environ is not _OS[2]:
        return
    lead_dims = next(iter(arguments.values())).dim() - 2
    forms = [_form(name, tensor, name in PER_TOKEN, lead_dims) for name, tensor in arguments.items()]
    forms += [_form(name, tensor, True, lead_dims) for name, tensor in results.items()]
    key = (number, problem.spec.key, variables, lead_dims, *forms)
    with _lock:
        if key not in _patterns:
            texts = _address(np.array([_text(text) for pair in variables for text in pair] + [0], "i8"))
            tensors = _address(np.array(forms, entry.TENSOR))
            fields = (_text(problem.spec.key), texts, lead_dims, tensors, len(results), _address(job))
            _patterns[key] = np.array((_operators[number]["patterns"], epoch, *fields), entry.PATTERN)
            _operators[number]["patterns"] = _patterns[key].ctypes.data
        _patterns[key]["epoch"] = epoch
