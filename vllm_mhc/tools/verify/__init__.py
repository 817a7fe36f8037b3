"""`vllm-mhc verify`: check that vLLM serves the model that was trained."""
