"""Our operators as methods of layers that call no shared op: vllm-ascend's, and vLLM's for HY-V4.

Each function takes the model's spec, then the arguments of the method that it replaces, under the same names.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_mhc import ops
from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.model_executor.released import vllm_calls
from vllm_mhc.model_executor.released.vllm_calls import Tensors, vary


# fmt: off
def ascend_pre(
    spec: MhcSpec, self: Any, x: Tensor, hc_fn: Tensor, hc_scale: Tensor, hc_base: Tensor, pre_mix: Tensor | None = None
) -> Tensors:
    spec = vary(spec, num_iters=self.hc_sinkhorn_iters, hc_eps=self.hc_eps, norm_eps=self.norm_eps)
    return tuple(ops.mhc_pre_sinkhorn(x, hc_fn, hc_scale, hc_base, spec=spec, pre_mix=pre_mix))


def ascend_post(spec: MhcSpec, self: Any, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return vllm_calls.post(spec, x, residual, post, comb)


def ascend_head(spec: MhcSpec, self: Any, x: Tensor, hc_fn: Tensor, hc_scale: Tensor, hc_base: Tensor) -> Tensor:
    return ops.mhc_head(x, hc_fn, hc_scale, hc_base, spec=spec)


def _glm_numbers(layer: Any) -> tuple[float, float, float, float, int]:
    return layer.rms_norm_eps, layer.hc_eps, layer.hc_eps, layer.mhc_post_mult_value, layer.mhc_sinkhorn_iterations


def ascend_glm_pre(
    spec: MhcSpec, self: Any, x: Tensor, hc_fn: Tensor, hc_scale: Tensor, hc_base: Tensor,
    norm_weight: Tensor | None = None, norm_eps: float = 0.0, norm_linear: object = None,
) -> Tensors:
    """`norm_linear` offers to take its input quantised; given a plain tensor, it quantises that itself."""
    return vllm_calls.pre(spec, x, hc_fn, hc_scale, hc_base, *_glm_numbers(self), 1, norm_weight, norm_eps)


def ascend_glm_post_pre(
    spec: MhcSpec, self: Any, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor,
    hc_fn: Tensor, hc_scale: Tensor, hc_base: Tensor,
    norm_weight: Tensor | None = None, norm_eps: float = 0.0, norm_linear: object = None,
) -> Tensors:
    gate = (hc_fn, hc_scale, hc_base, *_glm_numbers(self))
    return vllm_calls.post_pre(spec, x, residual, post, comb, *gate, norm_weight=norm_weight, norm_eps=norm_eps)
# fmt: on


def ascend_glm_aux(
    spec: MhcSpec, self: Any, hidden_states: Tensor, residual: Tensor, post: Tensor | None, comb: Tensor
) -> Tensor:
    """The mean of the streams that enter a layer, which draft models read."""
    return hidden_states if post is None else vllm_calls.post(spec, hidden_states, residual, post, comb).mean(-2)


def hy_pre(spec: MhcSpec, self: Any, x: Tensor) -> Tensors:
    return ops.mhc_pre_sinkhorn(x, self.hc_fn.weight, self.hc_scale, self.hc_base, spec=spec)[:2]


def hy_post(spec: MhcSpec, self: Any, x: Tensor, residual: Tensor, post: Tensor) -> Tensor:
    return ops.mhc_post(residual, torch.diag_embed(torch.ones_like(post)), x, post, spec=spec)


def hy_head(spec: MhcSpec, self: Any, x: Tensor) -> Tensor:
    return ops.mhc_head(x, self.hc_head_fn.weight, self.hc_head_scale, self.hc_head_base, spec=spec)
