"""The architectures that we register with vLLM. docs/backbones.md shows how to add one."""

from typing import Any, ClassVar

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.models import deepseek_v2, llama, mistral, qwen3, qwen3_moe

from vllm_mhc.model_executor.causal_lm import MhcCausalLM, decoder_for
from vllm_mhc.model_executor.decoder import MhcDecoder


class MhcLlamaForCausalLM(MhcCausalLM, llama.LlamaForCausalLM):
    model_cls = decoder_for(llama.LlamaModel)


class MhcMistralForCausalLM(MhcCausalLM, mistral.MistralForCausalLM):
    model_cls = decoder_for(mistral.MistralModel)


class MhcQwen2ForCausalLM(MhcLlamaForCausalLM):
    config_defaults: ClassVar = {"qkv_bias": True}


class MhcQwen3ForCausalLM(MhcCausalLM, qwen3.Qwen3ForCausalLM):
    model_cls = decoder_for(qwen3.Qwen3Model)


class MhcQwen3MoeForCausalLM(MhcCausalLM, qwen3_moe.Qwen3MoeForCausalLM):
    model_cls = decoder_for(qwen3_moe.Qwen3MoeModel)


class _DeepseekDecoder(MhcDecoder):
    def attend(self, layer: Any, positions: Tensor, h_in: Tensor) -> Tensor:
        no_scaling = () if layer.use_mha else (None,)
        h_out = layer.self_attn(positions, h_in, *no_scaling)
        # With sequence-parallel MoE, vLLM leaves this sum to its own layer loop, which shards the residual.
        # Our streams stay whole, and the MoE block shards its input by itself.
        if getattr(layer, "use_sequence_parallel_moe", False):
            return tensor_model_parallel_all_reduce(h_out)
        return h_out


class MhcDeepseekV3ForCausalLM(MhcCausalLM, deepseek_v2.DeepseekV3ForCausalLM):
    model_cls = decoder_for(deepseek_v2.DeepseekV2Model, _DeepseekDecoder)
    config_defaults: ClassVar = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


class Xing4_0ForCausalLM(MhcDeepseekV3ForCausalLM):
    def checkpoint_name(self, name: str) -> str:
        return name.replace("_hc.hc_", "_hc.")
