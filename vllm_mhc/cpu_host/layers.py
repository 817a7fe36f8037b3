"""Linear layers, experts and weight-only quantisation in plain torch."""

import threading
from typing import Any

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import unpack_from_int32
from torch import Tensor
from vllm.model_executor.kernels.linear import MPLinearKernel, MPLinearLayerConfig
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.utils.torch_utils import direct_register_custom_op

from vllm_mhc.cpu_host.limits import refuse

# Without bf16 instructions torch multiplies 16-bit matrices one dot product at a time. From this many tokens
# on, it is quicker to widen the weight to fp32, a slice that fits in the cache at a time.
WIDEN_FROM_TOKENS = 16
WIDENED_ELEMENTS = 1 << 20
HAS_BF16_MATMUL = torch.ops.mkldnn._is_mkldnn_bf16_supported() if torch.backends.mkldnn.is_available() else False


class _Widener(threading.local):
    """Reuses one buffer: fresh memory for each slice can cost more in page faults than the product does."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._buffer = torch.empty(WIDENED_ELEMENTS, dtype=torch.float32, device="cpu")

    def __call__(self, part: Tensor) -> Tensor:
        return self._buffer[: part.numel()].view(part.shape).copy_(part)


_widen = _Widener()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and HAS_BF16_MATMUL):
        return F.linear(x, weight, bias)
    return torch.ops.vllm.cpu_host_half_linear(x, weight, bias)


def _half_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.shape[:-1].numel() < WIDEN_FROM_TOKENS:
        return F.linear(x, weight, bias)
    wide = x.float()
    parts = weight.split(max(1, WIDENED_ELEMENTS // weight.shape[1]))
    out = torch.cat([F.linear(wide, _widen(part)) for part in parts], -1)
    return (out if bias is None else out + bias).to(x.dtype)


# An opaque op, or the compiled graph would keep whichever branch the warm-up took.
direct_register_custom_op(
    "cpu_host_half_linear",
    _half_linear,
    fake_impl=lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]),
    dispatch_key="CPU",
)


class Experts(CPUUnquantizedExperts):
    """Runs each expert that this rank holds on the tokens routed to it."""

    output_alignment = 1

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        return activation == MoEActivation.SILU

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """The checkpoint's layout will do."""
        refuse({"experts with a clamped activation (swiglu_limit)": self.moe_config.swiglu_limit})

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        local_ids = topk_ids if expert_map is None else expert_map[topk_ids]  # -1 for another rank's expert
        total = torch.zeros_like(output, dtype=torch.float32)
        for expert in local_ids[local_ids >= 0].unique().tolist():
            token, choice = torch.where(local_ids == expert)
            bias1, bias2 = (None if bias is None else bias[expert] for bias in (self.w1_bias, self.w2_bias))
            gate, up = linear(hidden_states[token], w1[expert], bias1).chunk(2, -1)
            result = linear(F.silu(gate) * up, w2[expert], bias2).float()
            if not apply_router_weight_on_input:
                result *= topk_weights[token, choice, None]
            total.index_add_(0, token, result)
        output.copy_(total)


class DequantizedLinear(MPLinearKernel):
    """Packed integer weights of compressed-tensors, expanded once as they load."""

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, config: MPLinearLayerConfig) -> tuple[bool, str | None]:
        if config.weight_type.size_bits not in (4, 8):
            return False, "the CPU host supports 4-bit and 8-bit weights only"
        return True, None

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        packed, scales, packed_zeros = self._get_weight_params(layer)
        bits, (inputs, outputs) = self.config.weight_type.size_bits, self.config.partition_weight_shape
        groups = unpack_from_int32(packed.data, bits, torch.Size((outputs, inputs))).float()
        groups = groups.view(*scales.shape, -1)
        if self.config.zero_points:
            groups -= unpack_from_int32(packed_zeros.data, bits, scales.shape, packed_dim=0)[..., None]
        weight = (groups * scales.data[..., None]).flatten(1).to(scales.dtype)
        self._transform_param(layer, self.w_q_name, lambda _: weight)

    def apply_weights(self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, getattr(layer, self.w_q_name), bias)
