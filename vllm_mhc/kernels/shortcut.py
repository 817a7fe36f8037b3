"""Lets an eager CPU call go straight to its backend when a call just like it has been validated before.

For one token, validation and the dispatcher cost as much as the kernel. Dynamo's TensorGuards compares every
argument's type, dtype, device, shape, strides and requires_grad, and the active dispatch modes, in under a microsecond.
"""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo.guards import TensorGuards

from vllm_mhc.kernels.backend import Backend

_MAX_ENTRIES = 1024
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_USUAL_KEYS = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)

_seen: dict[Hashable, tuple[TensorGuards, Backend]] = {}
forget = _seen.clear


def find(key: Hashable, tensors: list[Tensor]) -> Backend | None:
    entry = _seen.get(key)
    return entry[1] if entry is not None and entry[0].check(*tensors) else None


def applies_to(tensors: list[Tensor]) -> bool:
    """Whether the dispatcher would only pass these on: no tracer, mode or subclass wants to see the call."""
    is_watched = (torch._C._dispatch_tls_local_include_set() - _USUAL_KEYS).raw_repr()
    return not is_watched and all(type(t) in _PLAIN_TYPES and t.is_cpu and t.is_contiguous() for t in tensors)


def remember(key: Hashable, tensors: list[Tensor], backend: Backend) -> None:
    if len(_seen) >= _MAX_ENTRIES:
        forget()
    _seen[key] = (TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None), backend)
