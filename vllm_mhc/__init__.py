"""mHC models in vLLM, on fused kernels. Importing this loads neither torch nor vLLM."""


def register() -> None:
    """Entry point of the `mhc` general plugin: vLLM calls it in each of its processes."""
    from vllm_mhc.model_executor import plugin

    plugin.register()


def enable() -> None:
    """The offline twin of `vllm serve --plugin mhc`. Call it before `LLM(...)`."""
    from vllm_mhc.model_executor import opt_in

    register()
    opt_in.enable()
