"""Multi-token prediction (MTP): which of our checkpoints can draft with it, and on which class."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_mhc.configs.layout import is_mhc_key
from vllm_mhc.errors import CheckpointError
from vllm_mhc.model_executor.architectures import DRAFT, NATIVE, VLLM_DRAFT
from vllm_mhc.model_executor.differences import NATIVE_SETTINGS

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig


def route_draft(speculative: SpeculativeConfig) -> None:
    """vLLM has chosen its own MTP class for the draft. Put ours, which checks the load, before it."""
    target, config = speculative.target_model_config, speculative.draft_model_config.hf_config
    if target.architectures != [NATIVE["deepseek_v3"]] or config.architectures != [VLLM_DRAFT]:
        raise CheckpointError(
            "vllm-mhc supports MTP speculative decoding only for Xing4.0 and DeepSeek-V3 on vLLM's native layers, "
            f"not for {target.hf_config.model_type} on {target.architecture}. Remove --speculative-config"
        )
    # The block has no streams. Some drafters widen their buffers if they see `hc_mult`.
    for key in [key for key in vars(config) if is_mhc_key(key)]:
        delattr(config, key)
    config.update(NATIVE_SETTINGS["deepseek_v3"])
    config.architectures = [DRAFT, VLLM_DRAFT]  # vLLM 0.30 knows by the second name what the model returns
    speculative.update_arch_()
