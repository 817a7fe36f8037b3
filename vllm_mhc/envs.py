"""The environment variables that this package reads."""

import os

BACKEND = "VLLM_MHC_BACKEND"
CPU_HOST = "VLLM_MHC_CPU_HOST"
_BATCH_INVARIANT = "VLLM_BATCH_INVARIANT"
_BACKEND_KEY, _INVARIANT_KEY = map(os.environ.encodekey, (BACKEND, _BATCH_INVARIANT))
_encoded = os.environ._data  # type: ignore[attr-defined]


def forced_backend() -> str | None:
    return os.environ.get(BACKEND) or None


def batch_invariant() -> bool:
    """vLLM's own switch, read here so that the operators do not need vLLM."""
    return bool(int(os.environ.get(_BATCH_INVARIANT) or 0))


def choices() -> tuple[object, object]:
    """Changes whenever one of those two does. Every operator call asks, and os.environ.get takes a microsecond."""
    return _encoded.get(_BACKEND_KEY), _encoded.get(_INVARIANT_KEY)
