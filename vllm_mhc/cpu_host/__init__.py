"""Runs vLLM's official wheel, which has no CPU kernels, on a machine with no accelerator."""

import os

NO_PLATFORM = (
    "vLLM found no accelerator. To run on the CPU, set VLLM_MHC_CPU_HOST=1 (and if you set VLLM_PLUGINS, list "
    "mhc_cpu_host in it). If this machine has an accelerator, VLLM_LOGGING_LEVEL=DEBUG shows why vLLM missed it."
)


def platform() -> str | None:
    """Entry point of the platform plugin. Every vLLM process calls it, so it imports nothing."""
    if os.environ.get("VLLM_MHC_CPU_HOST") == "1":
        return "vllm_mhc.cpu_host.host.CpuHost"
    return None


def explain_missing_platform() -> None:
    """Where vLLM found no platform, make the error that it is going to raise name the host. Elsewhere, do nothing."""
    from vllm.platforms import current_platform

    if not current_platform.is_unspecified():
        return
    from vllm.config import DeviceConfig

    find_device = DeviceConfig.__post_init__

    def find_device_or_explain(config: DeviceConfig) -> None:
        if config.device in ("auto", ""):  # from `vllm serve` and from `LLM`
            raise RuntimeError(NO_PLATFORM)
        find_device(config)

    DeviceConfig.__post_init__ = find_device_or_explain
