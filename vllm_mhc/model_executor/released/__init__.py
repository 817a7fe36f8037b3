"""The opt-in for mHC models that vLLM implements itself: DeepSeek-V4 and V4.1, GLM5-next and HY-V4."""
