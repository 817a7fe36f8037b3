"""The backbones that can carry mHC. Cheap to import: it runs in every vLLM process."""

from typing import NamedTuple


class Backbone(NamedTuple):
    model_type: str  # in transformers
    prefix: str  # of its transformers classes: "Llama" for LlamaConfig and LlamaForCausalLM

    @property
    def architecture(self) -> str:
        return f"{self.prefix}ForCausalLM"

    @property
    def mhc_model_type(self) -> str:
        return f"mhc_{self.model_type}"

    @property
    def mhc_architecture(self) -> str:
        return f"Mhc{self.architecture}"


BACKBONES = {
    backbone.model_type: backbone
    for backbone in (
        Backbone("llama", "Llama"),
        Backbone("mistral", "Mistral"),
        Backbone("qwen2", "Qwen2"),
        Backbone("qwen3", "Qwen3"),
        Backbone("qwen3_moe", "Qwen3Moe"),
        Backbone("deepseek_v3", "DeepseekV3"),
    )
}

XING_MODEL_TYPE = "xing4_0"
XING_ARCHITECTURE = "Xing4_0ForCausalLM"

# Every model type that our own decoder serves, with its architecture.
ARCHITECTURES = {b.mhc_model_type: b.mhc_architecture for b in BACKBONES.values()} | {
    XING_MODEL_TYPE: XING_ARCHITECTURE
}
