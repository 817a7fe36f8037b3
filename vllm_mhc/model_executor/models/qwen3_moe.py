"""Qwen3-MoE. It stays native because vllm-ascend patches its attention, and for its expert parallelism."""

from vllm.config import VllmConfig
from vllm.model_executor.models import qwen3_moe

from vllm_mhc.model_executor.decoder import MhcDecoderLayer, MhcModel, build_causal_lm
from vllm_mhc.model_executor.trained_weights import TrainedWeights


class MhcQwen3MoeDecoderLayer(MhcDecoderLayer, qwen3_moe.Qwen3MoeDecoderLayer):
    pass


class MhcQwen3MoeModel(MhcModel, qwen3_moe.Qwen3MoeModel):
    layer_class = MhcQwen3MoeDecoderLayer


class MhcQwen3MoeForCausalLM(TrainedWeights, qwen3_moe.Qwen3MoeForCausalLM):
    supports_hc_sp = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        if vllm_config.model_config.hf_config.mlp_only_layers:
            self.packed_modules_mapping["gate_up_proj"] = ["gate_proj", "up_proj"]
        build_causal_lm(self, MhcQwen3MoeModel, vllm_config, prefix)
        self._describe_experts()
        self.init_mhc(vllm_config)

    def _describe_experts(self) -> None:
        """vLLM's MixtureOfExperts interface, which its load balancer reads."""
        blocks = [module for module in self.modules() if isinstance(module, qwen3_moe.Qwen3MoeSparseMoeBlock)]
        self.moe_layers = [block.experts for block in blocks]
        self.num_moe_layers, self.num_expert_groups, self.num_shared_experts = len(blocks), 1, 0
        for kind in ("logical", "physical", "local_physical", "routed", "redundant"):
            setattr(self, f"num_{kind}_experts", getattr(blocks[0], f"n_{kind}_experts") if blocks else 0)
