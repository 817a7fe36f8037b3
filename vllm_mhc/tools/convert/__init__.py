"""`vllm-mhc convert`: write an mHC checkpoint."""

from vllm_mhc.tools.convert.conversion import convert

__all__ = ["convert"]
