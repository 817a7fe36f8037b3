"""Qwen3. It stays native because vllm-ascend patches its attention, to fuse the split, the norms and RoPE."""

from vllm.config import VllmConfig
from vllm.model_executor.models import qwen3

from vllm_mhc.model_executor.decoder import MhcDecoderLayer, MhcModel, build_causal_lm
from vllm_mhc.model_executor.trained_weights import TrainedWeights


class MhcQwen3DecoderLayer(MhcDecoderLayer, qwen3.Qwen3DecoderLayer):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        config = vllm_config.model_config.hf_config
        super().__init__(config, vllm_config.cache_config, vllm_config.quant_config, prefix)


class MhcQwen3Model(MhcModel, qwen3.Qwen3Model):
    layer_class = MhcQwen3DecoderLayer


class MhcQwen3ForCausalLM(TrainedWeights, qwen3.Qwen3ForCausalLM):
    supports_hc_sp = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        build_causal_lm(self, MhcQwen3Model, vllm_config, prefix)
        self.init_mhc(vllm_config)
