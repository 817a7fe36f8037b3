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
_FOREIGN_MATHS: dict[str, tuple[object, ...]] = {
    "ada_rms_norm_t_cond": (False,),
    "index_topk": (),
    "llama_4_scaling": (),
    "moe_layer_freq": (1,),
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
}


def refuse_foreign_maths(config: Any) -> None:
    """It is not known which of the two such a model was trained with, so neither is assumed."""
    if config.model_type not in ("mistral", "deepseek_v3"):
        return
    for key, harmless in _FOREIGN_MATHS.items():
        if (value := getattr(config, key, None)) not in (None, *harmless):
            raise CheckpointError(
                f"vllm-mhc does not support {key}={value!r}, which transformers ignores for {config.model_type}. "
                "If the model was trained in transformers, delete the key from config.json"
            )


def native_differences(config: Any) -> Iterator[str]:
    """The settings that vLLM's native layers ignore, lack or read in another way."""
    backbone = config.model_type
    if config.hidden_act != "silu":
        yield f"hidden_act={config.hidden_act}"
    if config.rope_parameters["rope_type"] not in ("default", "linear", "llama3", "yarn"):
        yield f"rope_type={config.rope_parameters['rope_type']}"
    if backbone in ("qwen3", "qwen3_moe", "deepseek_v3") and config.attention_bias:
        yield "attention_bias"
    if backbone == "qwen3" and len(set(config.layer_types)) > 1:
        yield "a sliding window on only some layers"
    if backbone == "deepseek_v3" and not config.rope_interleave:
        yield "rope_interleave=false"
    if backbone == "deepseek_v3" and config.tie_word_embeddings:
        yield "tie_word_embeddings"
