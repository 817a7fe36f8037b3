"""The versions, chip and settings that a bug report needs."""

import os
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch

_PACKAGES = (
    *("vllm-mhc", "vllm", "torch", "transformers", "triton", "numba"),
    *("vllm-ascend", "torch-npu", "triton-ascend", "cann-ops-transformer"),
)
_VARIABLES = (
    "VLLM_MHC_",
    "VLLM_BATCH_INVARIANT",
    "VLLM_PLUGINS",
    "CUDA_VISIBLE_",
    "ASCEND_RT_VISIBLE_",
    "TRITON_INTERP",
)


def _device_facts(device: torch.device) -> dict[str, str]:
    if device.type == "cpu":
        return {"chip": f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"}
    api = torch.get_device_module(device)
    if device.type == "npu":
        toolkit = {"CANN": api.utils.get_cann_version() or "unknown"}
    else:
        toolkit = {"ROCm": torch.version.hip} if torch.version.hip else {"CUDA": str(torch.version.cuda)}
    return {"chip": api.get_device_name(device), **toolkit}


def describe_machine(device: torch.device) -> dict[str, str]:
    facts = {"system": platform.platform(), "python": platform.python_version(), **_device_facts(device)}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            facts[package] = version(package)
    return facts | {name: value for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)}
