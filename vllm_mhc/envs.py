"""The environment variables that this package reads."""

import os

BACKEND = "VLLM_MHC_BACKEND"
CPU_HOST = "VLLM_MHC_CPU_HOST"
BATCH_INVARIANT = "VLLM_BATCH_INVARIANT"


def forced_backend() -> str | None:
    return os.environ.get(BACKEND) or None


def batch_invariant() -> bool:
    """vLLM's own switch, read as vLLM reads it, so that the operators do not need vLLM."""
    value = os.environ.get(BATCH_INVARIANT)
    try:
        return int(value) != 0 if value else False
    except ValueError:
        raise ValueError(f"{BATCH_INVARIANT} is {value!r}; expected 0 or 1") from None
