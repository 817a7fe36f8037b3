import tests.support.engine  # noqa: F401  (selects the CPU host before any test imports vLLM)
