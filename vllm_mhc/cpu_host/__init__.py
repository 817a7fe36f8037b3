"""Runs vLLM's official wheel, which has no CPU kernels, on a machine with no accelerator."""

import os


def platform() -> str | None:
    """Entry point of the platform plugin. Every vLLM process calls it, so it imports nothing."""
    if os.environ.get("VLLM_MHC_CPU_HOST") == "1":
        return "vllm_mhc.cpu_host.host.CpuHost"
    return None
