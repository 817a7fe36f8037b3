"""The operators as opaque dispatcher ops on TND tensors.

The backend is chosen inside each op, so a compiled or cached graph never fixes one. Callers validate first.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_mhc.kernels.backend import Backend
from vllm_mhc.kernels.reference import Weights
from vllm_mhc.kernels.selection import select

_library = torch.library.Library("vllm_mhc", "DEF")
_POST = "Tensor x, Tensor h_res, Tensor h_out, Tensor h_post"
_PRE = "Tensor phi, Tensor alpha, Tensor bias, Tensor? norm_weight, Tensor? pre_mix"


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    # Library.define costs a third of torch.library.custom_op per call, which shows in decode.
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"vllm_mhc::{name}", fake, lib=_library)
    return getattr(torch.ops.vllm_mhc, name).default


def _backend(x: Tensor, spec: str) -> Backend | None:
    """None for an empty batch, which vendor ops refuse."""
    tokens, streams, hidden = x.shape
    return select(x.device, x.dtype, streams, hidden, spec) if tokens else None


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _weights(phi: Tensor, alpha: Tensor, bias: Tensor, norm_weight: Tensor | None) -> Weights:
    return Weights(phi.contiguous(), alpha.contiguous(), bias.contiguous(), _dense(norm_weight))


def _empty_streams(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _empty_row(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[2])


def _empty_pre(x: Tensor, *arguments: object) -> list[Tensor]:
    *_, pre_mix, _spec = arguments
    gate = x.shape[:2]
    mixes = [gate, (*gate, gate[1])] + ([] if pre_mix is None else [gate])
    return [_empty_row(x), *(x.new_empty(shape, dtype=torch.float32) for shape in mixes)]


def _empty_post_pre(x: Tensor, *arguments: object) -> list[Tensor]:
    return [_empty_streams(x), *_empty_pre(x, *arguments)]


def _post(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor, spec: str) -> Tensor:
    if (backend := _backend(x, spec)) is None:
        return _empty_streams(x)
    return backend.post(x.contiguous(), h_res.contiguous(), h_out.contiguous(), h_post.contiguous())


def _pre(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gain: Tensor | None,
    pre_mix: Tensor | None,
    spec: str,
) -> list[Tensor]:
    if (backend := _backend(x, spec)) is None:
        return _empty_pre(x, pre_mix, spec)
    return backend.pre(x.contiguous(), _weights(phi, alpha, bias, gain), _dense(pre_mix))


def _post_pre(
    x: Tensor,
    h_res: Tensor,
    h_out: Tensor,
    h_post: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gain: Tensor | None,
    pre_mix: Tensor | None,
    spec: str,
) -> list[Tensor]:
    if (backend := _backend(x, spec)) is None:
        return _empty_post_pre(x, pre_mix, spec)
    w = _weights(phi, alpha, bias, gain)
    return backend.post_pre(
        x.contiguous(), h_res.contiguous(), h_out.contiguous(), h_post.contiguous(), w, _dense(pre_mix)
    )


def _head(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, spec: str) -> Tensor:
    if (backend := _backend(x, spec)) is None:
        return _empty_row(x)
    return backend.head(x.contiguous(), _weights(phi, alpha, bias, None))


post = _define(f"post({_POST}, str spec) -> Tensor", _post, _empty_streams)
pre = _define(f"pre(Tensor x, {_PRE}, str spec) -> Tensor[]", _pre, _empty_pre)
post_pre = _define(f"post_pre({_POST}, {_PRE}, str spec) -> Tensor[]", _post_pre, _empty_post_pre)
head = _define("head(Tensor x, Tensor phi, Tensor alpha, Tensor bias, str spec) -> Tensor", _head, _empty_row)
