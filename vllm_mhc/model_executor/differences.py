"""Where vLLM reads a backbone's config differently from transformers, which is what the model was trained in."""

from collections.abc import Iterator
from typing import Any

from vllm_mhc.errors import CheckpointError

# What transformers always does for a backbone, where vLLM's native layers need to be told.
NATIVE_SETTINGS: dict[str, dict[str, Any]] = {
    "qwen2": {"qkv_bias": True},
    "deepseek_v3": {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
}

# Keys that ask for maths which vLLM or a model's own code has and transformers lacks, with their harmless values.
_FOREIGN_MATHS: dict[str, dict[str, tuple[object, ...]]] = {
    "mistral": {"ada_rms_norm_t_cond": (False,), "llama_4_scaling": ()},
    "deepseek_v3": {
        "index_topk": (),
        "llama_4_scaling": (),
        "moe_layer_freq": (1,),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
    },
}
# vLLM has copied these into any model's rope_parameters before we see its config, so they cannot just be dropped.
_FOREIGN_TO_ALL: dict[str, tuple[object, ...]] = {"rotary_pct": (1,), "rotary_emb_fraction": (1,)}

# The kinds of RoPE that the native layers have, with the keys that both libraries read alike.
_NATIVE_ROPE = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor", "truncate"),
}
_ANY_ROPE = ("rope_type", "rope_theta", "original_max_position_embeddings")


def refuse_foreign_maths(config: Any) -> None:
    """It is not known which of the two such a model was trained with, so neither is assumed."""
    harmless = _FOREIGN_MATHS.get(config.model_type, {}) | _FOREIGN_TO_ALL
    for key in config.backbone.unread(harmless):
        if (value := getattr(config, key, None)) not in (None, *harmless[key]):
            raise CheckpointError(
                f"vllm-mhc does not support {key}={value!r}, which transformers ignores for {config.model_type}. "
                "If the model was trained in transformers, delete the key from config.json"
            )


def native_differences(config: Any) -> Iterator[str]:
    """The settings that vLLM's native layers ignore, lack or read in another way."""
    backbone = config.model_type
    if config.hidden_act != "silu":
        yield f"hidden_act={config.hidden_act}"
    if not getattr(config, "is_causal", True):
        yield "is_causal=false"
    yield from _rope_differences(config)
    if backbone in ("qwen3", "qwen3_moe", "deepseek_v3") and config.attention_bias:
        yield "attention_bias"
    if backbone == "qwen3" and len(set(config.layer_types)) > 1:
        yield "a sliding window on only some layers"
    if backbone == "deepseek_v3" and not config.rope_interleave:
        yield "rope_interleave=false"
    if backbone == "deepseek_v3" and config.tie_word_embeddings:
        yield "tie_word_embeddings"


def _rope_differences(config: Any) -> Iterator[str]:
    rope, is_deepseek = config.rope_parameters, config.model_type == "deepseek_v3"
    kind = rope["rope_type"]
    if kind not in (("default", "yarn") if is_deepseek else _NATIVE_ROPE):
        yield f"rope_type={kind}"
    if kind != "default" and rope.get("partial_rotary_factor", 1) != 1:
        yield "partial_rotary_factor"
    if kind != "yarn":
        return
    if unset := [key for key in ("factor", "beta_fast", "beta_slow") if not rope.get(key, True)]:
        yield f"yarn's {unset[0]}={rope[unset[0]]}"
    elif config.max_position_embeddings > rope["factor"] * rope["original_max_position_embeddings"]:
        yield "a max_position_embeddings beyond yarn's factor"  # where vLLM's table of angles ends
    if is_deepseek:
        if rope.get("attention_factor") is not None:
            yield "yarn's attention_factor"
        if not rope.get("truncate", True):
            yield "yarn's truncate=false"
        scales = (rope.get("mscale", 1), rope.get("mscale_all_dim", 0))
        if scales != (1, 0) and not (rope.get("mscale") and rope.get("mscale_all_dim")):
            yield "only one of yarn's mscale and mscale_all_dim"


def native_rope(config: Any) -> dict[str, Any]:
    """Without the keys that only vLLM would act on, such as `rope_dim`, or `partial_rotary_factor` on plain RoPE."""
    rope = config.rope_parameters
    return {key: rope[key] for key in (*_ANY_ROPE, *_NATIVE_ROPE[rope["rope_type"]]) if key in rope}
