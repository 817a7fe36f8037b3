"""mHC models in vLLM, on fused kernels."""


def register() -> None:
    """Entry point of the `mhc` general plugin."""
