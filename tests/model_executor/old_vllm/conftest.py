from importlib.metadata import distributions

# `make test-versions` puts vLLM 0.30 in front of the usual one.
if not any(found.version.startswith("0.30.") for found in distributions(name="vllm")):
    collect_ignore_glob = ["test_*.py"]
