"""Our decoder on the real vLLM engine."""

import tests.engine  # noqa: F401  (it chooses the platform, which must come before vLLM is imported)
