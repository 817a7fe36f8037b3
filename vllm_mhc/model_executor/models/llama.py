"""Llama, Mistral and Qwen2, on vLLM's Llama layers.

They stay native because that is where vllm-ascend's RoPE kernel and fusion passes apply, and because vLLM 0.30, which
stable Ascend users have, lacks the Transformers backend that we build on.
"""

from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.models import llama

from vllm_mhc.model_executor.decoder import MhcDecoderLayer, MhcModel
from vllm_mhc.model_executor.trained_weights import TrainedWeights


class MhcLlamaDecoderLayer(MhcDecoderLayer, llama.LlamaDecoderLayer):
    pass


class MhcLlamaModel(MhcModel, llama.LlamaModel):
    layer_class = MhcLlamaDecoderLayer


class MhcLlamaForCausalLM(TrainedWeights, llama.LlamaForCausalLM):
    supports_hc_sp = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.init_mhc(vllm_config)

    def _init_model(self, vllm_config: VllmConfig, prefix: str = "", *_: Any, **__: Any) -> MhcLlamaModel:
        return MhcLlamaModel(vllm_config=vllm_config, prefix=prefix)
