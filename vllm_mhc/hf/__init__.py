"""Importing this lets transformers' Auto classes open mHC checkpoints, on any backbone. It does not need vLLM."""

from vllm_mhc.configs.model_types import resolve_on_demand
from vllm_mhc.hf.adapters import MHC_MODULES
from vllm_mhc.hf.plain_guard import refuse_plain_models
from vllm_mhc.hf.registry import find_config_class

__all__ = ["MHC_MODULES"]

resolve_on_demand(find_config_class)
refuse_plain_models()
