"""What none of our classes can serve as it was trained, refused by name at start-up."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vllm_mhc.errors import CheckpointError
from vllm_mhc.model_executor.architectures import NATIVE

if TYPE_CHECKING:
    from vllm.config import ModelConfig

# vLLM's DeepSeek attention renames yarn in the config that it is built from, and our loader then builds that config in
# transformers.
ROPE_INIT_FUNCTIONS.setdefault("deepseek_yarn", ROPE_INIT_FUNCTIONS["yarn"])


def rope_limit(config: Any) -> int | None:
    """Past this length transformers turns every token by other angles, which no cache of keys can follow."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = []
    for kind in [value for value in rope.values() if isinstance(value, dict)] or [rope]:  # one for each layer type
        if kind.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
        if kind.get("rope_type") == "longrope" and kind["short_factor"] != kind["long_factor"]:
            limits.append(kind["original_max_position_embeddings"])
    return min(limits, default=None)


def _unsupported(model: ModelConfig) -> Iterator[str]:
    if model.architectures == [NATIVE["deepseek_v3"]] and model.dtype == torch.float16:
        yield "float16 on DeepSeek-V3, whose layers then rescale the residual; use --dtype bfloat16"
    if (limit := rope_limit(model.hf_config)) and model.max_model_len > limit:
        yield (
            f"dynamic or longrope RoPE past {limit} tokens, where its angles depend on the sequence's length; "
            f"use --max-model-len {limit}"
        )
    if model.uses_mrope:
        yield "mrope_section, for which vLLM gives each token three positions"


def require_supported(model_config: ModelConfig) -> None:
    if reasons := list(_unsupported(model_config)):
        raise CheckpointError(f"vllm-mhc does not support {'; nor '.join(reasons)}")


def cannot_run(model_type: str, reason: str) -> CheckpointError:
    return CheckpointError(f"{model_type} converts and trains, but vLLM's Transformers backend cannot run it: {reason}")
