"""The environment variables that this package reads."""

import os

BACKEND = "VLLM_MHC_BACKEND"
CPU_HOST = "VLLM_MHC_CPU_HOST"


def forced_backend() -> str | None:
    return os.environ.get(BACKEND) or None


def batch_invariant() -> bool:
    """vLLM's own switch, read here so that the operators do not need vLLM."""
    return bool(int(os.environ.get("VLLM_BATCH_INVARIANT") or 0))
