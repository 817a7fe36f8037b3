"""Decide, in a worker that has not built its model yet, whether a released model's mHC runs on our operators."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from vllm_mhc import envs
from vllm_mhc.kernels.ascend.vllm_ascend import VllmAscendBackend
from vllm_mhc.log import logger
from vllm_mhc.model_executor.released.families import GLM, V4, V41, Family, find_family, read_maths
from vllm_mhc.model_executor.released.patching import Site, Switch, patch
from vllm_mhc.model_executor.released.sites import sites_for
from vllm_mhc.model_executor.warm_up import warm_up_for


def take_over(vllm_config: Any) -> bool:
    """Replace all of the model's call sites (True) or none, warm the backend up, and say which and why in one line."""
    model = vllm_config.model_config
    config, family = model.hf_text_config, find_family(model)
    platform, device = _platform()
    streams, spec = read_maths(family, config)
    sites, subject = sites_for(family, platform), f"{family.name} on {platform}"

    def warm_up() -> str:
        return warm_up_for(vllm_config, streams, config.hidden_size, device, spec)

    reason = _request() or _native_fault(family, platform)
    if not sites:
        if reason:
            raise ValueError(f"{reason}, but vllm-mhc cannot replace the mHC of {subject}; drop --plugin mhc")
        logger.warning("mHC of %s: took no call site; left all, because vllm-mhc has no replacement for them", subject)
        return False
    # Only the CPU backend has been measured against vLLM's own kernels: see docs/performance.md.
    if not reason and platform == "cpu" and warm_up() == "cpu":
        reason = "our CPU kernels were measured to be faster than vLLM's"
    if not reason:
        logger.warning(
            "mHC of %s: took no call site; left %s, because the native kernels are tuned and none of ours has been "
            "measured to match them here. Set %s to take them.",
            subject,
            _names(sites),
            envs.BACKEND,
        )
        return False
    _refuse_whole_step_kernels(vllm_config, reason)
    backend = warm_up()
    taken = _names(patch(sites, spec))
    left = "the exit's weighted sum, which has no gate to compute" if family is V41 else "none"
    logger.info("mHC of %s: took %s for backend %s, because %s; left %s", subject, taken, backend, reason, left)
    return True


def _platform() -> tuple[str, str]:
    """Its name in the table of sites, and torch's name for its device."""
    from vllm.platforms import current_platform

    device = current_platform.device_type
    return "rocm" if current_platform.is_rocm() else device, device


def _names(sites: Iterable[Site]) -> str:
    return ", ".join(dict.fromkeys(site.name for site in sites if not isinstance(site, Switch)))


def _request() -> str | None:
    if forced := envs.forced_backend():
        return f"{envs.BACKEND} is {forced}"
    return "VLLM_BATCH_INVARIANT is set" if envs.batch_invariant() else None


def _native_fault(family: Family, platform: str) -> str | None:
    """Why the model's own path is missing, unfused or wrong, if it is."""
    if platform == "cuda":
        return None
    if platform == "npu":
        return _ascend_fault(family)
    if platform == "rocm":
        from vllm.model_executor.layers import mhc

        has_kernels = family not in (V4, V41, GLM) or mhc.HAS_TILELANG_MHC or mhc.HAS_AITER_MHC
        return None if has_kernels else "vLLM's path is unfused without TileLang or AITER"
    if family is GLM:
        return "vLLM's path here ignores the norm that GLM passes it"
    if family is V4 and platform == "xpu":
        return None
    if family is V4 and platform == "cpu" and hasattr(torch.ops._C, "hc_pre_fused_cpu"):
        return None
    return "this build of vLLM has no mHC kernels for it"


def _ascend_fault(family: Family) -> str | None:
    with suppress(ImportError):
        VllmAscendBackend.register_ops()
    pre = {V4: "npu_hc_pre_v2", V41: "npu_hc_pre_v3", GLM: "npu_hc_pre_v2"}.get(family)
    if pre and (missing := [op for op in (pre, "npu_hc_post") if not hasattr(torch.ops._C_ascend, op)]):
        return f"vllm-ascend lacks {' and '.join(missing)}"
    return None


def _refuse_whole_step_kernels(vllm_config: Any, reason: str) -> None:
    """These run whole layers themselves, so they would use their own mHC while the log names ours."""
    extra = vllm_config.additional_config if isinstance(vllm_config.additional_config, dict) else {}
    options = {
        "--monokernel": getattr(vllm_config.kernel_config, "monokernel", False),
        "xlite_graph_config": extra.get("xlite_graph_config", {}).get("enabled"),
    }
    for option, is_on in options.items():
        if is_on:
            raise ValueError(f"{option} brings its own mHC kernels, but {reason}; drop {option} or --plugin mhc")
