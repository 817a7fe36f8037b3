"""DeepSeek-V3 and Xing4.0. They stay native for MLA, whose Ascend kernels vllm-ascend gives to this attention alone."""

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models import deepseek_v2

from vllm_mhc.model_executor.decoder import MhcDecoderLayer, MhcModel
from vllm_mhc.model_executor.trained_weights import TrainedWeights

_LATENT_NORM_EPS = 1e-6  # transformers' value, whatever rms_norm_eps is


def set_latent_norm_eps(attention: nn.Module) -> None:
    for norm in attention.children():
        if isinstance(norm, RMSNorm):
            norm.variance_epsilon = _LATENT_NORM_EPS


class MhcDeepseekV3DecoderLayer(MhcDecoderLayer, deepseek_v2.DeepseekV2DecoderLayer):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__(vllm_config, prefix)
        set_latent_norm_eps(self.self_attn)

    def attend(self, positions: Tensor, h_in: Tensor) -> Tensor:
        return self.self_attn(positions, h_in, None)


class MhcDeepseekV3Model(MhcModel, deepseek_v2.DeepseekV2Model):
    layer_class = MhcDeepseekV3DecoderLayer

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        # What its weight loader reads.
        self.use_mha = False
        self.num_redundant_experts = vllm_config.parallel_config.eplb_config.num_redundant_experts
        self.fused_shared_expert_layers = frozenset(
            index
            for index, layer in enumerate(self.layers)
            if getattr(getattr(layer, "mlp", None), "is_fused_shared_expert_enabled", False)
        )
        self.is_fused_shared_expert_enabled = bool(self.fused_shared_expert_layers)  # in vLLM 0.30


class MhcDeepseekV3ForCausalLM(TrainedWeights, deepseek_v2.DeepseekV3ForCausalLM):
    supports_hc_sp = True
    model_cls = MhcDeepseekV3Model

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.init_mhc(vllm_config)
