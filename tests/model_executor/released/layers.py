"""Builds and runs stacks of the real decoder layers, and computes in fp64 what they should give."""

from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch import nn

from tests.model_executor.released.stand_ins import StandInAttention, StandInMoE, attend, feed_forward, randomize
from vllm_mhc import ops
from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.kernels import reference
from vllm_mhc.kernels.reference import Weights
from vllm_mhc.model_executor.released.families import GLM, HY, V4, V41

LAYERS, STREAMS, HIDDEN, TOKENS = 3, 4, 128, 7
# Far from the defaults and from each other, so that a dropped or swapped number shows.
ITERS, HC_EPS, RMS_EPS, MAGNITUDE = 3, 0.02, 0.1, 1.5
NUMBERS = {"hc_mult": STREAMS, "hc_sinkhorn_iters": ITERS, "hc_eps": HC_EPS, "rms_norm_eps": RMS_EPS}
SPECS = {
    V4: MhcSpec(num_iters=ITERS, hc_eps=HC_EPS, norm_eps=RMS_EPS),
    V41: MhcSpec(num_iters=ITERS, hc_eps=HC_EPS, norm_eps=RMS_EPS, delayed_pre=True),
    GLM: MhcSpec(num_iters=ITERS, hc_eps=HC_EPS, norm_eps=RMS_EPS),
    HY: MhcSpec(mix="identity", hc_eps=HC_EPS, norm_eps=RMS_EPS, post_eps=HC_EPS, post_scale=MAGNITUDE),
}


def make_config(family, dtype=torch.float32):
    """A stand-in for VllmConfig. What only attention and MoE read is left to the mock."""
    hf = MagicMock(**NUMBERS, hidden_size=HIDDEN, num_hidden_layers=LAYERS, hc_magnitude=MAGNITUDE)
    hf.configure_mock(
        architectures=family.architectures[:1], mlp_layer_types=["sparse"] * LAYERS, mhc=True, enable_ihc=True
    )
    return MagicMock(
        model_config=SimpleNamespace(
            model="tiny", hf_config=hf, hf_text_config=hf, dtype=dtype, enable_sleep_mode=False
        ),
        kernel_config=MagicMock(enable_jit_warmup=False, monokernel=False),
        parallel_config=MagicMock(use_sequence_parallel_moe=False, enable_expert_parallel=False),
        additional_config={},
    )


def embeddings(dtype=torch.float32):
    return torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(1)).to(dtype)


def expand(x):
    return x.unsqueeze(1).repeat(1, STREAMS, 1)


def stand_in(monkeypatch, module_name):
    """Import a model's module, and put stand-ins in place of its attention and MoE classes."""
    module = import_module(module_name)
    for name, value in list(vars(module).items()):
        if isinstance(value, type) and name.endswith("Attention"):
            monkeypatch.setattr(module, name, StandInAttention)
        elif isinstance(value, type) and name.endswith(("MoE", "MoEFused")):
            monkeypatch.setattr(module, name, StandInMoE)
        elif isinstance(value, type) and name.endswith("DecoderLayer") and hasattr(value, "attention_cls"):
            monkeypatch.setattr(value, "attention_cls", StandInAttention)
    answers = {"_select_dsv4_attn_cls": StandInAttention, "_use_sequence_parallel": False, "_is_moe": True}
    for name, answer in answers.items():
        if hasattr(module, name):
            monkeypatch.setattr(module, name, lambda *_, answer=answer: answer)
    if module_name.endswith("deepseek_v41.nvidia.model"):
        monkeypatch.setattr(module, "hc_expand", lambda x, _: expand(x))  # a Triton kernel that only copies
    return module


def stack(make_layer, dtype=torch.float32):
    """`make_layer(index, prefix)` for each layer, with random weights."""
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_default_torch_dtype(dtype):
        layers = randomize(nn.ModuleList(make_layer(index, f"model.layers.{index}") for index in range(LAYERS)))
    if hasattr(first := layers[0], "hc_attn_fn_broadcast"):  # as the models do once their weights are loaded
        first.hc_attn_fn_broadcast = first.hc_attn_fn.view(-1, STREAMS, HIDDEN).sum(1)
    return layers


def blocks(layers):
    """The mHC weights and the function of each block, in order."""
    for layer in layers:
        norms = [module for name, module in layer.named_children() if name.endswith("norm")]
        if hasattr(layer, "hc_attn_layer"):
            gates = [layer.hc_attn_layer.hc_pre, layer.hc_mlp_layer.hc_pre]
            weights = [(gate.hc_fn.weight, gate.hc_scale, gate.hc_base) for gate in gates]
        else:
            weights = [[getattr(layer, f"hc_{at}_{w}") for w in ("fn", "scale", "base")] for at in ("attn", "ffn")]
        for w, norm, function in zip(weights, norms, (attend, feed_forward), strict=True):
            yield Weights(*(t.detach().double() for t in (*w, norm.weight))), function


def exact_streams(layers, x, spec):
    x = expand(x).double()
    pre_mix = torch.eye(STREAMS).double()[0].expand(len(x), -1) if spec.delayed_pre else None
    for weights, function in blocks(layers):
        h_in, h_post, h_res, *h_pre = reference.pre(x, weights, spec, pre_mix)
        pre_mix = h_pre[0] if h_pre else None
        x = reference.post(x, h_res, function(h_in), h_post)
    return x


def transformers_streams(layers, x, family):
    """The same from transformers' own hyper-connection of that family."""
    if family is V4 or not find_spec("transformers.models.glm5_next"):  # which 5.14 lacks; the maths is the same
        from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection as Connection
    else:
        from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextHyperConnection as Connection
    connection, x = Connection(SimpleNamespace(**NUMBERS, hidden_size=HIDDEN)), expand(x).float()[None]
    for weights, function in blocks(layers):
        connection.load_state_dict({"fn": weights.phi, "scale": weights.alpha, "base": weights.bias})
        post, comb, h_in = connection(x)
        h_out = function(nn.functional.rms_norm(h_in, (HIDDEN,), weights.norm_weight.float(), RMS_EPS))
        x = post[..., None] * h_out[..., None, :] + comb.mT @ x
    return x[0].double()


def assert_matches(got, layers, family, dtype=torch.float32):
    """`got` is the streams after the last layer, or their mean."""
    x = embeddings(dtype)
    oracles = [exact_streams(layers, x, SPECS[family])]
    if family in (V4, GLM):
        oracles.append(transformers_streams(layers, x, family))
    assert got.dtype == dtype
    for want in oracles:
        want = want.mean(1) if got.dim() == 2 else want
        # bf16 streams are rounded after each of the six blocks.
        assert (got - want).norm() / want.norm() < (2e-5 if dtype == torch.float32 else 2e-2)


def finish(x, residual, post_mix, res_mix, family):
    """Apply the post that the last layer left to its model."""
    if residual is None:
        return x
    return ops.mhc_post(residual, res_mix, x, post_mix.squeeze(-1), spec=SPECS[family])


def run_glm(layers, x):
    state = (x, None, None, None)
    for layer in layers:
        state = layer(torch.arange(len(x)), *state)
    return state[0]
