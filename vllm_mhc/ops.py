"""The public mHC operators: validate, then dispatch. They need torch, never vLLM.

`L` is `(T,)` or `(B, S)`. Streams are bf16, fp16 or fp32; `phi`, `alpha`, `bias` and the mixes are fp32.
docs/operators.md has the maths and the contract.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.errors import BackendError
from vllm_mhc.kernels import library, reference, validation
from vllm_mhc.kernels.reference import Weights
from vllm_mhc.kernels.selection import select, use_backend

__all__ = [
    "BackendError",
    "MhcSpec",
    "mhc_head",
    "mhc_post",
    "mhc_post_pre",
    "mhc_pre_sinkhorn",
    "use_backend",
    "warm_up",
]


class PreResult(NamedTuple):
    h_in: Tensor
    h_post: Tensor
    h_res: Tensor


class DelayedPreResult(NamedTuple):
    h_in: Tensor
    h_post: Tensor
    h_res: Tensor
    h_pre: Tensor


class PreGradResult(NamedTuple):
    h_in: Tensor
    h_post: Tensor
    h_res: Tensor
    h_pre: Tensor
    hc_before_norm: Tensor
    inv_rms: Tensor
    sum_out: Tensor
    norm_out: Tensor


class SeamResult(NamedTuple):
    x_next: Tensor
    h_in: Tensor
    h_post: Tensor
    h_res: Tensor


class DelayedSeamResult(NamedTuple):
    x_next: Tensor
    h_in: Tensor
    h_post: Tensor
    h_res: Tensor
    h_pre: Tensor


_BASE = MhcSpec()
_BASE_NUMBERS = (_BASE.num_iters, _BASE.hc_eps, _BASE.norm_eps)


@lru_cache(maxsize=256, typed=True)
def _base_spec(num_iters: int, hc_eps: float, norm_eps: float) -> MhcSpec:
    return MhcSpec(num_iters=num_iters, hc_eps=hc_eps, norm_eps=norm_eps)


def _resolve(spec: MhcSpec | None, num_iters: int, hc_eps: float, norm_eps: float) -> MhcSpec:
    numbers = (num_iters, hc_eps, norm_eps)
    if spec is not None:
        if not isinstance(spec, MhcSpec):
            raise TypeError(f"spec is {type(spec).__name__}; expected an MhcSpec")
        if numbers != _BASE_NUMBERS:
            raise ValueError("num_iters, hc_eps and norm_eps are part of spec; give them there, not beside it")
        return spec
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        # dynamic=True makes even these symbolic, but the kernels are specialised on them.
        return _base_spec.__wrapped__(*(guard_scalar(number) for number in numbers))
    return _base_spec(*numbers)


def _with_intermediates(x: Tensor, w: Weights, spec: MhcSpec, pre_mix: Tensor | None) -> PreGradResult:
    if spec.mix != "sinkhorn":
        raise ValueError(f"need_grad returns Sinkhorn's steps, but spec.mix is {spec.mix!r}")
    h_in, h_post, h_res = reference.pre(x, w, spec, pre_mix)[:3]
    projection, inv_rms = reference.project(x, w.phi, spec)
    m, n = projection * inv_rms, x.shape[-2]
    steps = reference.sinkhorn_steps(m, w, n, spec)
    sum_out, norm_out = (
        torch.stack([total for total, _ in steps]),
        torch.stack([matrix for _, matrix in steps]),
    )
    return PreGradResult(h_in, h_post, h_res, reference.pre_gate(m, w, n, spec), projection, inv_rms, sum_out, norm_out)


def mhc_pre_sinkhorn(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    hc_mult: int | None = None,
    num_iters: int = 20,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    need_grad: bool = False,
    *,
    norm_weight: Tensor | None = None,
    spec: MhcSpec | None = None,
    pre_mix: Tensor | None = None,
) -> PreResult | DelayedPreResult | PreGradResult:
    """Collapse the streams `x (L,n,D)` into a block's input, and compute the mixes for its output.

    `h_in` is RMS-normalised when `norm_weight` is given. `need_grad` appends the intermediates of a backward pass.
    """
    spec = _resolve(spec, num_iters, hc_eps, norm_eps)
    w = Weights(phi, alpha, bias, norm_weight)
    if need_grad or hc_mult is not None:
        validation.check({"x": x, **w._asdict(), "pre_mix": pre_mix} if need_grad else {"x": x}, spec)
    if hc_mult is not None and hc_mult != x.shape[-2]:
        raise ValueError(f"hc_mult is {hc_mult}; expected {x.shape[-2]}, the number of streams in x")
    if need_grad:
        return _with_intermediates(x, w, spec, pre_mix)
    results = library.pre.call(spec, x, *w, pre_mix)
    return PreResult(*results) if pre_mix is None else DelayedPreResult(*results)


def mhc_post(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor, *, spec: MhcSpec = _BASE) -> Tensor:
    """Mix the streams and add a block's output: `x_next[i] = h_post[i] * h_out + sum_j h_res[j, i] * x[j]`.

    The maths is the same in every variant; `spec` only keeps a model on one backend.
    """
    return library.post.call(spec, x, h_res, h_out, h_post)


def mhc_post_pre(
    x: Tensor,
    h_res: Tensor,
    h_out: Tensor,
    h_post: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    norm_weight: Tensor | None = None,
    num_iters: int = 20,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    spec: MhcSpec | None = None,
    pre_mix: Tensor | None = None,
) -> SeamResult | DelayedSeamResult:
    """The fused seam: one block's `mhc_post`, then the next block's `mhc_pre_sinkhorn` and RMSNorm."""
    spec = _resolve(spec, num_iters, hc_eps, norm_eps)
    results = library.post_pre.call(spec, x, h_res, h_out, h_post, phi, alpha, bias, norm_weight, pre_mix)
    return SeamResult(*results) if pre_mix is None else DelayedSeamResult(*results)


def mhc_head(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    spec: MhcSpec | None = None,
) -> Tensor:
    """The learned exit: collapse the streams to `(L,D)` with `phi (n,n*D)`, `alpha (1,)` and `bias (n,)`."""
    return library.head.call(_resolve(spec, _BASE.num_iters, hc_eps, norm_eps), x, phi, alpha, bias)


def warm_up(streams: int, hidden: int, dtype: torch.dtype, device: torch.device | str, spec: MhcSpec = _BASE) -> str:
    """Choose, compile and check the backend now instead of on the first call, and return its name."""
    validation.check_sizes(streams, hidden, dtype)
    indexed_device = torch.empty(0, device=device).device
    return select(indexed_device, dtype, streams, hidden, spec.key).name
