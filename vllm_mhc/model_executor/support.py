"""What our decoder cannot serve, refused by name at start-up."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from vllm_mhc.configs.backbones import ARCHITECTURES
from vllm_mhc.configs.classes import MhcConfig
from vllm_mhc.configs.layout import MhcLayout
from vllm_mhc.errors import CheckpointError

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def _unsupported(vllm_config: "VllmConfig") -> Iterator[str]:
    model = vllm_config.model_config
    config = model.hf_config
    backbone = config.backbone.model_type
    if backbone == "deepseek_v3":
        if model.dtype == torch.float16:
            yield "float16 on DeepSeek-V3, whose layers then rescale the residual; use --dtype bfloat16"
        if getattr(config, "llama_4_scaling", None):
            yield "llama_4_scaling on DeepSeek-V3"
        if not config.rope_interleave:
            yield "rope_interleave=false, which vLLM's DeepSeek attention would ignore"
        if config.tie_word_embeddings:
            yield "tie_word_embeddings, which vLLM's DeepSeek model would ignore"
    if backbone == "qwen3" and len(set(config.layer_types)) > 1:
        yield "a sliding window on only some layers, which vLLM's Qwen3 attention would ignore"
    if getattr(config, "ada_rms_norm_t_cond", False):
        yield "ada_rms_norm_t_cond"


def require_supported(vllm_config: "VllmConfig") -> MhcLayout:
    model = vllm_config.model_config
    config = model.hf_config
    model_type = type(config).model_type
    if not isinstance(config, MhcConfig) or ARCHITECTURES[model_type] not in model.architectures:
        raise CheckpointError(f"config.json: architectures {model.architectures} contradicts model_type {model_type!r}")
    layout = config.mhc_layout()
    if reasons := list(_unsupported(vllm_config)):
        raise ValueError(f"vllm-mhc does not support {'; nor '.join(reasons)}")
    return layout
