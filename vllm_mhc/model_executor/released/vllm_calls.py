"""Our operators under the signatures of vLLM's mHC ops and kernels.

Each function takes the model's spec, then the arguments of what it replaces, under the same names. The numbers in a
call overrule the spec. `n_splits`, `tile_n`, `stream` and the packed copies of `fn` only tune vLLM's own kernels.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from vllm_mhc import ops
from vllm_mhc.configs.spec import MhcSpec

Tensors = tuple[Tensor, ...]


@lru_cache(maxsize=256)
def _cached_variant(key: str, **options: Any) -> MhcSpec:
    return replace(MhcSpec.from_key(key), **options)


def vary(spec: MhcSpec, **options: Any) -> MhcSpec:
    """`dataclasses.replace`, cheap enough for every call."""
    if torch.compiler.is_compiling():
        return replace(spec, **options)
    # A key leaves these out where they equal the eps that they default to, and that one may be about to change.
    return _cached_variant(spec.key, **{"pre_eps": spec.pre_eps, "gain_eps": spec.gain_eps} | options)


def _gates(
    spec: MhcSpec, numbers: tuple[Any, ...], gain: Tensor | None, gain_eps: float, pre_mix: Tensor | None = None
) -> dict[str, Any]:
    """The keyword arguments of our pre and seam."""
    rms_eps, pre_eps, sinkhorn_eps, post_scale, iterations = numbers
    spec = vary(
        spec,
        norm_eps=rms_eps,
        pre_eps=pre_eps,
        hc_eps=sinkhorn_eps,
        post_scale=post_scale,
        num_iters=iterations,
        gain_eps=None if gain is None else gain_eps,
        delayed_pre=pre_mix is not None,
    )
    return {"spec": spec, "norm_weight": gain, "pre_mix": pre_mix}


def _their_order(h_in: Tensor, h_post: Tensor, h_res: Tensor, *h_pre: Tensor) -> Tensors:
    return h_post.unsqueeze(-1), h_res, h_in, *h_pre


def _pre(residual: Tensor, weights: Tensors, gates: dict[str, Any]) -> Tensors:
    fn, scale, base = weights
    return _their_order(*ops.mhc_pre_sinkhorn(residual, fn, scale, base, **gates))


def _seam(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, weights: Tensors, gates: dict[str, Any]) -> Tensors:
    x_next, *results = ops.mhc_post_pre(residual, comb, x, post.squeeze(-1), *weights, **gates)
    return x_next, *_their_order(*results)


def _or_first_stream(pre_mix: Tensor | None, residual: Tensor) -> Tensor:
    if pre_mix is None:
        pre_mix = residual.new_zeros(residual.shape[:-1], dtype=torch.float32)
        pre_mix[..., 0].fill_(1)
    return pre_mix


def _copy_to_streams(x: Tensor, streams: int) -> Tensor:
    return x.unsqueeze(-2).repeat(1, streams, 1)


def post(spec: MhcSpec, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor) -> Tensor:
    return ops.mhc_post(residual, comb_res_mix, x, post_layer_mix.squeeze(-1), spec=spec)


# fmt: off
def head(
    spec: MhcSpec, hidden_states: Tensor, hc_fn: Tensor, hc_scale: Tensor, hc_base: Tensor,
    rms_norm_eps: float, hc_eps: float,
) -> Tensor:
    return ops.mhc_head(hidden_states, hc_fn, hc_scale, hc_base, spec=vary(spec, norm_eps=rms_norm_eps, hc_eps=hc_eps))


def head_kernel(
    spec: MhcSpec, hs_flat: Tensor, fn: Tensor, hc_scale: Tensor, hc_base: Tensor, rms_eps: float, hc_eps: float
) -> Tensor:
    return head(spec, hs_flat, fn, hc_scale, hc_base, rms_eps, hc_eps)


def pre(
    spec: MhcSpec, residual: Tensor, fn: Tensor, hc_scale: Tensor, hc_base: Tensor,
    rms_eps: float, hc_pre_eps: float, hc_sinkhorn_eps: float, hc_post_mult_value: float, sinkhorn_repeat: int,
    n_splits: int = 1, norm_weight: Tensor | None = None, norm_eps: float = 0.0,
) -> Tensors:
    numbers = (rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat)
    return _pre(residual, (fn, hc_scale, hc_base), _gates(spec, numbers, norm_weight, norm_eps))


def pre_broadcast(
    spec: MhcSpec, residual: Tensor, fn: Tensor, hc_scale: Tensor, hc_base: Tensor,
    rms_eps: float, hc_pre_eps: float, hc_sinkhorn_eps: float, hc_post_mult_value: float, sinkhorn_repeat: int,
    n_splits: int = 1, norm_weight: Tensor | None = None, norm_eps: float = 1e-6, fn_broadcast: Tensor | None = None,
) -> Tensors:
    """The first pre of a model, where `residual` is still the embedding."""
    streams = _copy_to_streams(residual, fn.shape[1] // residual.shape[-1])
    numbers = (rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat)
    return streams, *_pre(streams, (fn, hc_scale, hc_base), _gates(spec, numbers, norm_weight, norm_eps))


def post_pre(
    spec: MhcSpec, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor,
    fn: Tensor, hc_scale: Tensor, hc_base: Tensor,
    rms_eps: float, hc_pre_eps: float, hc_sinkhorn_eps: float, hc_post_mult_value: float, sinkhorn_repeat: int,
    n_splits: int = 1, tile_n: int = 1, norm_weight: Tensor | None = None, norm_eps: float = 0.0,
) -> Tensors:
    numbers = (rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat)
    gates = _gates(spec, numbers, norm_weight, norm_eps)
    return _seam(x, residual, post_layer_mix, comb_res_mix, (fn, hc_scale, hc_base), gates)


def delayed_pre(
    spec: MhcSpec, residual: Tensor, fn: Tensor, hc_scale: Tensor, hc_base: Tensor,
    rms_eps: float, hc_pre_eps: float, hc_sinkhorn_eps: float, hc_post_mult_value: float, sinkhorn_repeat: int,
    pre_mix: Tensor | None = None, x: Tensor | None = None, norm_weight: Tensor | None = None, norm_eps: float = 1e-6,
) -> Tensors:
    """With `x`, the mixes come from it and not from `residual`. The first layer passes its embedding that way."""
    numbers = (rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat)
    gates = _gates(spec, numbers, norm_weight, norm_eps, _or_first_stream(pre_mix, residual))
    if x is None:
        return _pre(residual, (fn, hc_scale, hc_base), gates)
    # Copies of x have its RMS, and zero columns keep all but the first out of the projection.
    width = residual.shape[-2] * residual.shape[-1]
    weights = (torch.nn.functional.pad(fn, (0, width - fn.shape[1])), hc_scale, hc_base)
    h_post, h_res, _, h_pre = _pre(_copy_to_streams(x, width // x.shape[1]).view_as(residual), weights, gates)
    return h_post, h_res, _pre(residual, weights, gates)[2], h_pre


def delayed_post_pre(
    spec: MhcSpec, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor,
    fn: Tensor, hc_scale: Tensor, hc_base: Tensor,
    rms_eps: float, hc_pre_eps: float, hc_sinkhorn_eps: float, hc_post_mult_value: float, sinkhorn_repeat: int,
    pre_mix: Tensor | None = None, norm_weight: Tensor | None = None, norm_eps: float = 1e-6, capture_aux: bool = False,
    *, stream: object = None, reduce_results: bool = False, boundary_weight: Tensor | None = None,
) -> Tensors:
    """The last result is the streams' mean, which draft models read, or empty without `capture_aux`."""
    if reduce_results:
        from vllm.distributed import tensor_model_parallel_all_reduce

        x = tensor_model_parallel_all_reduce(x)
    numbers = (rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat)
    gates = _gates(spec, numbers, norm_weight, norm_eps, _or_first_stream(pre_mix, residual))
    results = _seam(x, residual, post_layer_mix, comb_res_mix, (fn, hc_scale, hc_base), gates)
    return *results, results[0].mean(-2) if capture_aux else x.new_empty(0, x.shape[-1])


def delayed_op(
    spec: MhcSpec, residual: Tensor, fn: Tensor, hc_scale: Tensor, hc_base: Tensor,
    rms_eps: float, hc_pre_eps: float, hc_sinkhorn_eps: float, hc_post_mult_value: float, sinkhorn_repeat: int,
    pre_mix: Tensor | None = None, x: Tensor | None = None, norm_weight: Tensor | None = None, norm_eps: float = 1e-6,
    sublayer_out: Tensor | None = None, post_layer_mix: Tensor | None = None, comb_res_mix: Tensor | None = None,
    fn_packed: Tensor | None = None,
) -> Tensors:
    """A delayed pre, after a post if `sublayer_out` is given."""
    gate = (fn, hc_scale, hc_base, rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat)
    if sublayer_out is not None:
        assert post_layer_mix is not None and comb_res_mix is not None
        if x is None:
            return delayed_post_pre(
                spec, sublayer_out, residual, post_layer_mix, comb_res_mix, *gate, pre_mix, norm_weight, norm_eps
            )[:-1]
        residual = post(spec, sublayer_out, residual, post_layer_mix, comb_res_mix)
    return residual, *delayed_pre(spec, residual, *gate, pre_mix, x, norm_weight, norm_eps)
# fmt: on
