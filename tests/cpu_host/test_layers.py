from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("vllm")

from compressed_tensors.compressors import pack_to_int32
from vllm.model_executor.kernels.linear import MPLinearLayerConfig
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.scalar_type import ScalarType

from vllm_mhc.cpu_host import layers


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("tokens", [0, 1, layers.WIDEN_FROM_TOKENS + 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_linear(monkeypatch, tokens, dtype):
    monkeypatch.setattr(layers, "WIDENED_ELEMENTS", 64)
    x, weight, bias = (torch.randint(-3, 4, shape).to(dtype) for shape in ((tokens, 16), (10, 16), (10,)))
    expected = F.linear(x.float(), weight.float(), bias.float()).to(dtype)
    torch.testing.assert_close(layers.linear(x, weight, bias), expected, atol=0, rtol=0)


def test_expert_parallel_ranks_add_up_to_the_whole_layer():
    x, w1, w2 = torch.randn(9, 8), torch.randn(4, 12, 8), torch.randn(4, 8, 6)
    weights, ids = torch.rand(9, 4).topk(2)
    gate, up = torch.einsum("tkfd,td->tkf", w1[ids], x).chunk(2, -1)
    expected = torch.einsum("tk,tkdf,tkf->td", weights, w2[ids], F.silu(gate) * up)

    outputs, no_biases = torch.empty(2, 9, 8), SimpleNamespace(w1_bias=None, w2_bias=None)
    for out, expert_map in zip(outputs, torch.tensor([[0, 1, -1, -1], [-1, -1, 0, 1]]), strict=True):
        held = expert_map >= 0
        layers.Experts.apply(no_biases, out, x, w1[held], w2[held], weights, ids.int(), expert_map, False)

    torch.testing.assert_close(outputs.sum(0), expected)


@pytest.mark.parametrize(("bits", "group", "has_zeros"), [(4, 8, False), (4, 8, True), (8, 32, False)])
def test_packed_weights_are_dequantised(bits, group, has_zeros):
    integers = torch.randint(-8, 8, (16, 32), dtype=torch.int8)
    scales = torch.rand(16, 32 // group)
    zeros = torch.randint(-3, 4, scales.shape, dtype=torch.int8) * has_zeros
    layer = torch.nn.Module()
    tensors = {"q": pack_to_int32(integers, bits), "s": scales, "z": pack_to_int32(zeros, bits, packed_dim=0)}
    for name, tensor in tensors.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    config = MPLinearLayerConfig((32, 16), (32, 16), ScalarType.uint(bits, 0), torch.float32, group, has_zeros)

    kernel = layers.DequantizedLinear(config, *tensors)
    kernel.process_weights_after_loading(layer)

    expected = (integers - zeros.repeat_interleave(group, 1)) * scales.repeat_interleave(group, 1)
    torch.testing.assert_close(kernel.apply_weights(layer, torch.eye(32)), expected.T)


def test_other_experts_and_weights_are_refused():
    assert [kind for kind in MoEActivation if layers.Experts._supports_activation(kind)] == [MoEActivation.SILU]
    with pytest.raises(ValueError, match="swiglu_limit"):
        layers.Experts.process_weights_after_loading(SimpleNamespace(moe_config=SimpleNamespace(swiglu_limit=7)), None)
    config = MPLinearLayerConfig((32, 16), (32, 16), ScalarType.uint(2, 0), torch.float32, 8, False)
    assert layers.DequantizedLinear.can_implement(config) == (
        False,
        "the CPU host supports 4-bit and 8-bit weights only",
    )
