"""The four operators, and the way from a call to a backend.

Each is an opaque dispatcher op on TND tensors. The backend is chosen inside it, so a compiled or cached graph never
fixes one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.kernels import shortcut, validation
from vllm_mhc.kernels.backend import Problem, ReferenceBackend
from vllm_mhc.kernels.reference import Weights
from vllm_mhc.kernels.selection import select, settings

_library = torch.library.Library("vllm_mhc", "DEF")
_PER_TOKEN = ("x", "h_res", "h_out", "h_post", "pre_mix")


class Operator:
    """`on_backend(backend, *tensors)` computes it, and `empty(*tensors)` allocates results of the same shapes."""

    def __init__(
        self, name: str, arguments: str, returns: str, on_backend: Callable[..., Any], empty: Callable[..., Any]
    ) -> None:
        self.name, self.arguments, self.on_backend, self.empty = name, tuple(arguments.split()), on_backend, empty
        schema = ", ".join(f"Tensor{'?' * (argument in validation.OPTIONAL)} {argument}" for argument in self.arguments)
        # Library.define costs a third of torch.library.custom_op per call, which shows in decode.
        _library.define(f"{name}({schema}, str spec) -> {returns}")
        _library.impl(name, self._behind_dispatcher, "CompositeExplicitAutograd")
        torch.library.register_fake(f"vllm_mhc::{name}", lambda *given: empty(*given[:-1]), lib=_library)
        self.op = getattr(torch.ops.vllm_mhc, name).default

    def _behind_dispatcher(self, *given: Any) -> Any:
        *tensors, spec_key = given
        x = tensors[0]
        tokens, streams, hidden = x.shape
        if not tokens:  # which vendor ops refuse
            return self.empty(*tensors)
        backend = select(x.device, x.dtype, streams, hidden, spec_key)
        return self.on_backend(backend, *[None if t is None else t.contiguous() for t in tensors])

    def call(self, spec: MhcSpec, *tensors: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._checked_call(spec, tensors)
        present = [t for t in tensors if t is not None]
        shape = getattr(tensors[0], "shape", None)
        key = (self, spec.key, shape, len(present), torch.is_grad_enabled(), settings())
        if (backend := shortcut.find(key, present)) is not None:
            return self.on_backend(backend, *tensors)
        results = self._checked_call(spec, tensors)
        x, second = tensors[:2]
        is_plain_tnd = x.dim() == 3 and len(x) > 0 and (self.arguments[1] != "h_res" or second.dim() == 3)
        if shortcut.applies_to(present) and is_plain_tnd and not _wants_grad(tensors):
            shortcut.remember(key, present, select(x.device, x.dtype, x.shape[1], x.shape[2], spec.key))
        return results

    def _checked_call(self, spec: MhcSpec, tensors: tuple[Any, ...]) -> Any:
        named = validation.check(dict(zip(self.arguments, tensors, strict=True)), spec, is_head=self.name == "head")
        x = named["x"]
        if _wants_grad(tensors):
            differentiable = ReferenceBackend(Problem(x.device, x.dtype, x.shape[-2], x.shape[-1], spec))
            return self.on_backend(differentiable, *named.values())
        if x.dim() == 3:
            return self.op(*named.values(), spec.key)
        rows = [t.flatten(0, 1) if name in _PER_TOKEN and t is not None else t for name, t in named.items()]
        results, lead = self.op(*rows, spec.key), x.shape[:2]
        return results.unflatten(0, lead) if isinstance(results, Tensor) else [t.unflatten(0, lead) for t in results]


def _wants_grad(tensors: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _empty_streams(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _empty_row(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[2])


def _empty_pre(x: Tensor, *others: object) -> list[Tensor]:
    gate, pre_mix = x.shape[:2], others[-1]
    mixes = [gate, (*gate, gate[1])] + ([] if pre_mix is None else [gate])
    return [_empty_row(x), *(x.new_empty(shape, dtype=torch.float32) for shape in mixes)]


_POST, _PRE = "x h_res h_out h_post", "phi alpha bias norm_weight pre_mix"

post = Operator("post", _POST, "Tensor", lambda backend, *t: backend.post(*t), _empty_streams)
pre = Operator(
    "pre", f"x {_PRE}", "Tensor[]", lambda backend, *t: backend.pre(t[0], Weights(*t[1:5]), t[5]), _empty_pre
)
post_pre = Operator(
    "post_pre",
    f"{_POST} {_PRE}",
    "Tensor[]",
    lambda backend, *t: backend.post_pre(*t[:4], Weights(*t[4:8]), t[8]),
    lambda *t: [_empty_streams(*t), *_empty_pre(*t)],
)
head = Operator("head", "x phi alpha bias", "Tensor", lambda backend, x, *w: backend.head(x, Weights(*w)), _empty_row)
