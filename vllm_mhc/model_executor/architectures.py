"""The names under which vLLM knows our classes. Cheap to import: it runs in every vLLM process."""

from vllm_mhc.configs.model_types import XING_ARCHITECTURE

# The backbones that run on vLLM's native layers, by model type. Each file in models/ says why.
NATIVE = {
    "llama": "MhcLlamaForCausalLM",
    "mistral": "MhcMistralForCausalLM",
    "qwen2": "MhcQwen2ForCausalLM",
    "qwen3": "MhcQwen3ForCausalLM",
    "qwen3_moe": "MhcQwen3MoeForCausalLM",
    "deepseek_v3": "MhcDeepseekV3ForCausalLM",
}
# All others run on its Transformers backend.
DENSE, MOE = "MhcTransformersForCausalLM", "MhcTransformersMoEForCausalLM"
# The multi-token prediction block of DeepSeek-V3 and Xing4.0: our class, and the one of vLLM's that it extends.
DRAFT, VLLM_DRAFT = "MhcDeepseekV3MTP", "DeepSeekMTPModel"

MODEL_CLASSES = {
    NATIVE["llama"]: "llama:MhcLlamaForCausalLM",
    NATIVE["mistral"]: "llama:MhcLlamaForCausalLM",
    NATIVE["qwen2"]: "llama:MhcLlamaForCausalLM",
    NATIVE["qwen3"]: "qwen3:MhcQwen3ForCausalLM",
    NATIVE["qwen3_moe"]: "qwen3_moe:MhcQwen3MoeForCausalLM",
    NATIVE["deepseek_v3"]: "deepseek_v3:MhcDeepseekV3ForCausalLM",
    DRAFT: "deepseek_v3_mtp:MhcDeepseekV3MTP",
    DENSE: "any_backbone:TransformersForCausalLM",
    MOE: "any_backbone:TransformersMoEForCausalLM",
}


def is_xing_taken() -> bool:
    """Whether vLLM or another plugin serves Xing4.0. We never register its name, so the order of loading is moot."""
    from vllm.model_executor.models import ModelRegistry

    return XING_ARCHITECTURE in ModelRegistry.get_supported_archs()
