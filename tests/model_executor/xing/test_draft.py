"""MTP. vLLM's CPU runner does not speculate, so its config, loader and models are called by hand.

Attention gets a stand-in that needs no cache, and the routed experts one that needs no kernel.
"""

import shutil

import pytest
import torch
import torch.nn.functional as F

from tests.model_executor.xing.draft_oracle import DraftOracle
from tests.support.mhc_models import edit_config, edit_tensors
from vllm_mhc.errors import CheckpointError
from vllm_mhc.model_executor import opt_in

MTP = {"method": "mtp", "num_speculative_tokens": 1}
BLOCK = "model.layers.3."


def attention_stand_in(self, query, key, value, **_):
    q, k, v = (t.reshape(len(t), -1, self.head_size).transpose(0, 1) for t in (query, key, value))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.impl.scale).transpose(0, 1).flatten(1)


def moe_stand_in(moe, x, **_):
    """With the weights and the routing settings that vLLM's module holds."""
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

    router, experts = moe.experts.router, moe.experts.routed_experts
    settings = (router.top_k, router.renormalize, router.num_expert_group, router.topk_group, router.scoring_func)
    with torch.compiler.set_stance("force_eager"):
        weights, chosen = grouped_topk(
            x, x @ moe.gate.weight.T, *settings, moe.routed_scaling_factor, router.e_score_correction_bias
        )
    gate, up = torch.einsum("td,tkid->tki", x, experts.w13_weight[chosen]).chunk(2, -1)
    routed = torch.einsum("tk,tki,tkdi->td", weights, F.silu(gate) * up, experts.w2_weight[chosen])
    return routed + moe.shared_experts(x)


def configure(folder, speculative=MTP, **options):
    from vllm import EngineArgs

    options = {"dtype": "float32", "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}, **options}
    args = EngineArgs(str(folder), **options)
    config = args.create_engine_config()
    args.speculative_config = dict(speculative)  # only now, as the CPU's platform would refuse it
    config.speculative_config = args.create_speculative_config(config.model_config, config.parallel_config)
    return config


@pytest.fixture
def load(monkeypatch, tmp_path, reference_backend):
    """The target and its draft, which shares the target's embedding and head as it does in a runner."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import cleanup_dist_env_and_memory, init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.model_loader import base_loader, get_model
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2MoE
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

    def use_plain_linears(model, *_):  # in place of packing the weights for kernels
        for module in model.modules():
            module.cpu_linear = F.linear

    monkeypatch.setattr(Attention, "forward", attention_stand_in)
    monkeypatch.setattr(DeepseekV2MoE, "forward", moe_stand_in)
    monkeypatch.setattr(base_loader, "process_weights_after_loading", use_plain_linears)
    monkeypatch.setattr(torch.ops._C, "silu_and_mul", None, raising=False)  # looked up, but never called
    monkeypatch.setattr("gc.collect", lambda *_: 0)
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")

    def load(folder, **options):
        config = configure(folder, **options)
        with set_current_vllm_config(config):
            init_distributed_environment(1, 0, f"file://{tmp_path}/rendezvous", 0, "gloo")
            initialize_model_parallel()
            target = get_model(vllm_config=config)
            return target, load_eagle_model(target, config)

    yield load
    cleanup_dist_env_and_memory()


@pytest.fixture
def with_draft(mhc_model, tmp_path):
    def with_draft(family):
        tiny = mhc_model(family)
        folder, oracle = shutil.copytree(tiny.folder, tmp_path / family), tiny.oracle()
        draft = DraftOracle(oracle.config)
        edit_tensors(folder, draft.stored_tensors())
        return folder, oracle, draft

    return with_draft


@pytest.mark.parametrize("family", ["xing4_0", "deepseek_v3"])
@torch.no_grad()
def test_two_steps_of_drafting_match_the_oracle(load, with_draft, family):
    folder, oracle, draft_oracle = with_draft(family)
    if family == "xing4_0":  # a block may have its own copies of these
        copies = {"embed_tokens": oracle.model.embed_tokens, "shared_head.head": oracle.lm_head}
        edit_tensors(folder, {f"{BLOCK}{name}.weight": module.weight.data for name, module in copies.items()})
    else:  # transformers does not write these, and vLLM would assume DeepSeek-V2's
        edit_config(folder, scoring_func=..., topk_method=...)
    target, draft = load(folder, trust_remote_code=True)
    ids, positions = torch.arange(3, 45), torch.arange(40)
    states, expected = target(ids[:40], positions), oracle.model(ids[None, :40], use_cache=False).last_hidden_state[0]
    for step in (1, 2):
        for_logits, states = draft(ids[step : step + 40], positions, states)
        expected, logits = draft_oracle(oracle, ids[step : step + 40], expected)
        torch.testing.assert_close(draft.compute_logits(for_logits), logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "tensor", "complaint"),
    [
        ("self_attn.o_proj.weight", None, "lacks .*o_proj"),
        ("mlp.shared_experts.up_proj.weight", None, "lacks .*up_proj"),
        ("mlp.experts.5.down_proj.weight", None, "lacks .*experts"),
        ("eh_proj.bias", torch.ones(128), "eh_proj.bias"),
        ("attn_hc.hc_scale", torch.ones(3), "attn_hc"),
        ("hnorm.weight", torch.ones(512), "hnorm.weight has shape"),
    ],
)
def test_a_block_with_a_tensor_missing_or_to_spare_is_refused(load, with_draft, name, tensor, complaint):
    folder, *_ = with_draft("xing4_0")
    edit_tensors(folder, {BLOCK + name: tensor})
    with pytest.raises(CheckpointError, match=complaint):
        load(folder)


def test_a_checkpoint_without_the_block_is_refused(load, mhc_model):
    with pytest.raises(CheckpointError, match=r"lacks tensors for model\.layers\.3\."):
        load(mhc_model("deepseek_v3").folder)


@pytest.mark.parametrize("method", ["mtp", "deepseek_mtp"])
def test_the_drafts_config_has_no_streams_and_keeps_the_name_that_vllm_looks_for(mhc_model, method):
    folder = mhc_model("xing4_0").folder
    config = configure(folder, MTP | {"method": method, "model": str(folder)}, hf_overrides={opt_in.CONFIG_KEY: True})
    draft = config.speculative_config.draft_model_config
    assert (draft.architecture, draft.use_mla) == ("MhcDeepseekV3MTP", True)
    assert "DeepSeekMTPModel" in draft.hf_config.architectures
    assert not hasattr(draft.hf_config, "hc_mult")
    assert config.model_config.hf_config.hc_mult == 4


def test_a_plain_model_keeps_vllms_draft(mhc_model):
    config = configure(mhc_model("deepseek_v3").plain_folder)
    assert config.speculative_config.draft_model_config.architectures == ["DeepSeekMTPModel"]


def test_another_backbone_with_a_draft_block_is_refused_by_name(mhc_model, tmp_path):
    import vllm

    folder = shutil.copytree(mhc_model("llama").folder, tmp_path / "glm")
    edit_config(folder, model_type="mhc_glm4_moe", architectures=...)
    is_servable = not vllm.__version__.startswith("0.30.")
    with pytest.raises(CheckpointError, match="MTP .* not for glm4_moe" if is_servable else "Transformers backend"):
        configure(folder)
