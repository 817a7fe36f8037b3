"""Wherever vLLM would read a config in its own way, it serves what transformers computes or refuses by name."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, PreTrainedConfig

from tests.model_executor.parity import CHUNKING, TOLERANCE, generate, offline_error
from tests.support.any_model import HEAD_SIZE, WINDOW, convert_with_oracle, save_plain_model
from tests.support.engine import open_llm
from tests.support.mhc_models import edit_config, edit_tensors, save_mhc_model
from vllm_mhc.errors import CheckpointError
from vllm_mhc.model_executor.architectures import NATIVE

pytestmark = pytest.mark.engine


def rope(kind, **keys):
    """With a small theta, so that every frequency shows within the prompts."""
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **keys}}


def yarn(**keys):
    return rope("yarn", **{"factor": 4.0, "original_max_position_embeddings": 64, **keys})


def longrope(original, long=4.0):
    factors = {"short_factor": [2.0] * (HEAD_SIZE // 2), "long_factor": [long] * (HEAD_SIZE // 2)}
    return rope("longrope", factor=2.0, original_max_position_embeddings=original, **factors)


LLAMA3 = rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
WINDOWS = {"use_sliding_window": True, "sliding_window": WINDOW}
SOME_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}

# A value other than the default, for each declared key that the native layers follow. A backbone gets all of its own.
FOLLOWED = {
    "vocab_size": 330, "hidden_size": 96, "intermediate_size": 80, "num_hidden_layers": 4, "head_dim": 32,
    "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 300, "rms_norm_eps": 0.1,
    "pad_token_id": 7, "bos_token_id": 8, "eos_token_id": 9, "mlp_bias": True, "max_window_layers": 0,
    "initializer_range": 0.5, "use_cache": False, "pretraining_tp": 2, "attention_dropout": 0.5,
    "decoder_sparse_step": 2, "mlp_only_layers": [1], "num_experts": 6, "n_routed_experts": 12,
    "moe_intermediate_size": 48, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2, "n_shared_experts": 2,
    "first_k_dense_replace": 2, "routed_scaling_factor": 1.5, "num_mtp_layers": 2,
    "output_router_logits": True, "router_aux_loss_coef": 0.5,
    "kv_lora_rank": 48, "q_lora_rank": None, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 8,
    **WINDOWS,
    **rope("default"),
}  # fmt: skip
# Keys that vLLM's code reads, and that transformers ignores on the backbones that do not declare them.
STRAY = {
    "attention_bias": True, "bias": True, "qkv_bias": True, "mlp_bias": True, "qk_norm": False, "logit_scale": 2.0,
    "attention_chunk_size": 32, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "num_kv_heads": 1,
    "shared_expert_intermediate_size": 32, "kv_lora_rank": 32, "rotary_emb_base": 50.0,
    "sliding_window": WINDOW, "target_layer_count": 1, "mrope_section": [2, 3, 3], "moe_router_dtype": "bfloat16",
}  # fmt: skip


def declared(model_type):
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return {field.name for field in dataclasses.fields(CONFIG_MAPPING[model_type])} - common


def followed(model_type):
    return {key: value for key, value in FOLLOWED.items() if key in declared(model_type)}


def stray(model_type):
    return {key: value for key, value in STRAY.items() if key not in declared(model_type)}


ON_NATIVE_LAYERS = [
    *((name, {"tie_word_embeddings": True}) for name in NATIVE if name != "deepseek_v3"),
    ("llama", {"attention_bias": True}),
    ("llama", {"partial_rotary_factor": 0.5}),
    ("llama", rope("default", rope_dim=8)),
    ("llama", rope("default", use_fope=True)),
    ("llama", rope("default", mrope_section=[2, 3, 3])),
    ("llama", rope("linear", factor=2.0)),
    ("llama", LLAMA3),
    ("llama", yarn(attention_factor=1.5, truncate=False, beta_fast=4.0, beta_slow=2.0)),
    ("llama", yarn(mscale=0.5, mscale_all_dim=2.0)),
    ("qwen2", {"qkv_bias": False}),
    ("qwen2", WINDOWS | SOME_WINDOWS),
    ("qwen3", WINDOWS | {"layer_types": ["full_attention"] * 4}),
    ("qwen3_moe", {"norm_topk_prob": True}),
    ("deepseek_v3", {"norm_topk_prob": False, "rms_norm_eps": 0.1}),
    ("deepseek_v3", yarn()),
    ("deepseek_v3", yarn(mscale=0.5, mscale_all_dim=2.0, beta_fast=4.0, beta_slow=2.0)),
]
ON_THE_TRANSFORMERS_BACKEND = [
    *((name, {"hidden_act": "gelu"}) for name in ("llama", "mistral", "qwen2", "qwen3")),
    *((name, {"attention_bias": True}) for name in ("qwen3", "qwen3_moe", "deepseek_v3")),
    ("llama", rope("dynamic", factor=2.0, alpha=9.0)),
    ("llama", rope("proportional", partial_rotary_factor=0.5)),
    ("llama", longrope(original=256)),
    ("llama", longrope(original=64, long=2.0)),
    ("llama", yarn(factor=None)),
    ("llama", yarn(beta_fast=None)),
    ("llama", yarn(factor=1.5)),
    ("qwen3", WINDOWS | SOME_WINDOWS),
    ("deepseek_v3", {"rope_interleave": False}),
    ("deepseek_v3", {"tie_word_embeddings": True}),
    ("deepseek_v3", rope("linear", factor=2.0)),
    ("deepseek_v3", yarn(attention_factor=1.0)),
    ("deepseek_v3", yarn(truncate=False)),
    ("deepseek_v3", yarn(mscale=0.5)),
    ("deepseek_v3", yarn(mscale_all_dim=0.5)),
    ("deepseek_v2", {"topk_method": "greedy", "n_group": 2, "topk_group": 1}),
    ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.5, "residual_multiplier": 0.5}),
    ("gemma2", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    ("olmo", {"clip_qkv": 0.5}),
    ("phi3", {"sliding_window": WINDOW}),
]
REFUSED = [
    ("llama", {"rotary_pct": 0.5}, "rotary_pct=0.5, which transformers ignores"),
    ("phi3", {"rotary_emb_fraction": 0.5}, "rotary_emb_fraction=0.5"),
    ("mistral", {"ada_rms_norm_t_cond": True}, "ada_rms_norm_t_cond=True"),
    ("mistral", {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling="),
    ("deepseek_v3", {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling="),
    ("deepseek_v3", {"index_topk": 8}, "index_topk=8"),
    ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq=2"),
    ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
    ("deepseek_v3", {"topk_method": "greedy"}, "topk_method='greedy'"),
    ("llama", longrope(original=64), "longrope RoPE past 64 tokens"),
    ("llama", rope("dynamic", factor=4.0) | {"max_position_embeddings": 64}, "use --max-model-len 64"),
    ("granite", rope("default", mrope_section=[2, 3, 3]), "mrope_section"),
    ("llama", {"is_causal": False}, "is not causal"),
    ("gemma", {"use_bidirectional_attention": True}, "is not causal"),
    ("qwen3_moe", {"hidden_act": "relu"}, "experts are not plain SwiGLU"),
    ("deepseek_v3", {"hidden_act": "relu"}, "experts are not plain SwiGLU"),
    ("deepseek_v2", {"v_head_dim": 64}, "values are wider than its keys"),
    ("falcon", {"alibi": True}, "its own attention mask, as for ALiBi"),
    ("gemma3_text", {"attn_logit_softcapping": 0.5}, "soft cap"),
    ("gpt2", {"add_cross_attention": True}, "cross-attention"),
]


def cases(rows, quick):
    """Those that set one of the `quick` keys are in `make test`."""
    return [
        pytest.param(*row, id=f"{row[0]}-{json.dumps(row[1])}", marks=[] if quick & set(row[1]) else [pytest.mark.slow])
        for row in rows
    ]


def open_tiny(folder, **options):
    return open_llm(folder, **{"skip_tokenizer_init": True, **CHUNKING, **options})


def assert_served(folder, oracle, is_native, **options):
    with open_tiny(folder, **options) as llm:
        assert offline_error(oracle, generate(llm)) < TOLERANCE
        assert llm.llm_engine.model_config.using_transformers_backend() != is_native


@pytest.fixture
def build(tmp_path):
    return lambda model_type, keys: convert_with_oracle(save_plain_model(model_type, tmp_path / "plain", **keys))


@pytest.mark.parametrize("model_type", NATIVE)
def test_every_declared_key_is_varied(model_type):
    rows = [*ON_NATIVE_LAYERS, *ON_THE_TRANSFORMERS_BACKEND, *REFUSED]
    assert declared(model_type) <= set(FOLLOWED).union(*(keys for name, keys, *_ in rows if name == model_type))


@pytest.mark.slow
@pytest.mark.parametrize("keys", [followed, stray])
@pytest.mark.parametrize("model_type", NATIVE)
def test_keys_that_change_no_route(build, model_type, keys):
    folder, oracle = build(model_type, keys(model_type))
    assert_served(folder, oracle, is_native=True)
    assert_served(folder, oracle, is_native=False, model_impl="transformers")


@pytest.mark.parametrize(("model_type", "keys"), cases(ON_NATIVE_LAYERS, {"partial_rotary_factor", "rms_norm_eps"}))
def test_settings_that_the_native_layers_follow(build, model_type, keys):
    assert_served(*build(model_type, keys), is_native=True)


@pytest.mark.parametrize(("model_type", "keys"), cases(ON_THE_TRANSFORMERS_BACKEND, {"attention_bias", "topk_method"}))
def test_settings_that_the_transformers_backend_follows(build, model_type, keys):
    assert_served(*build(model_type, keys), is_native=False)


@pytest.mark.parametrize(("model_type", "keys", "cause"), cases(REFUSED, {"rotary_pct", "is_causal", "alibi"}))
def test_settings_that_are_refused(build, model_type, keys, cause):
    folder, _ = build(model_type, keys)
    with pytest.raises(CheckpointError, match=cause), open_tiny(folder):
        pass


def test_float16_is_refused_on_deepseeks_native_layers(mhc_model):
    with pytest.raises(CheckpointError, match="float16"), open_tiny(mhc_model("deepseek_v3").folder, dtype="float16"):
        pass


def test_the_default_length_stops_where_rope_would_change(build):
    folder, _ = build("llama", rope("dynamic", factor=4.0))
    with open_tiny(folder, max_model_len=None) as llm:
        assert llm.llm_engine.model_config.max_model_len == 256


def test_xings_published_rope_stays_on_the_native_layers(tmp_path):
    scaling = {"beta_fast": 32, "beta_slow": 1, "factor": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
    scaling |= {"original_max_position_embeddings": 4096, "type": "yarn"}
    keys = {"rope_scaling": scaling, "rope_theta": 10000, "max_position_embeddings": 262144}
    model = save_mhc_model("xing4_0", tmp_path, **keys)
    edit_config(model.folder, **keys, rope_parameters=..., moe_layer_freq=1, ep_size=1)
    assert_served(model.folder, model.oracle(), is_native=True)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "is_native"), [("llama", True), ("qwen3", True), ("granite", False)])
def test_a_head_of_its_own_wins_over_a_tied_config(tmp_path, model_type, is_native):
    plain = save_plain_model(model_type, tmp_path / "plain", tie_word_embeddings=True)
    embeddings = load_file(plain / "model.safetensors")["model.embed_tokens.weight"]
    edit_tensors(plain, {"lm_head.weight": torch.roll(embeddings, 1, 0) / 8})
    assert_served(*convert_with_oracle(plain), is_native)
