"""What none of our classes can serve as it was trained, refused by name at start-up."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from vllm_mhc.errors import CheckpointError
from vllm_mhc.model_executor.architectures import NATIVE

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def _unsupported(model: ModelConfig) -> Iterator[str]:
    if model.architectures == [NATIVE["deepseek_v3"]] and model.dtype == torch.float16:
        yield "float16 on DeepSeek-V3, whose layers then rescale the residual; use --dtype bfloat16"


def require_supported(model_config: ModelConfig) -> None:
    if reasons := list(_unsupported(model_config)):
        raise CheckpointError(f"vllm-mhc does not support {'; nor '.join(reasons)}")
