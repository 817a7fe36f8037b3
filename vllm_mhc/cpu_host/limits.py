"""What the host does not cover, refused at start-up, before it can give a wrong answer."""

from __future__ import annotations

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from vllm_mhc.versions import VLLM_RELEASES, release_of

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig


def refuse(features: dict[str, Any]) -> None:
    """Raise if any of the named features is in use."""
    if used := [name for name, is_used in features.items() if is_used]:
        raise ValueError(f"The CPU host (VLLM_MHC_CPU_HOST=1) does not support {', '.join(used)}.")


def check_vllm_version() -> None:
    found, usable = version("vllm"), [name for name, release in VLLM_RELEASES.items() if release.cpu_host]
    refuse({f"vLLM {found}: it needs {' or '.join(usable)}": release_of(found) not in usable})


def check_config(config: VllmConfig) -> None:
    cache_dtype = config.cache_config.cache_dtype
    refuse(
        {
            "speculative decoding": config.speculative_config,
            "KV cache transfer or offloading": config.kv_transfer_config or config.cache_config.kv_offloading_size,
            "dual-batch overlap": config.parallel_config.enable_dbo,
            f"--kv-cache-dtype {cache_dtype}": cache_dtype != "auto",
        }
    )
    if model := config.model_config:
        refuse(
            {
                "state-space or linear-attention layers": model.is_hybrid or model.is_attention_free,
                "multimodal models": model.is_multimodal_model,
                "LoRA on mixture-of-experts models": config.lora_config and model.is_moe,
            }
        )
        if model.quantization:
            _check_compressed_tensors(model)


def _check_compressed_tensors(model: ModelConfig) -> None:
    quantization = getattr(model.hf_config, "quantization_config", {})
    schemes = quantization.get("config_groups", {}).values()
    formats = {scheme.get("format") or quantization["format"] for scheme in schemes}
    refuse(
        {
            **{f"the {name} format of compressed-tensors": name != "pack-quantized" for name in formats},
            "quantised activations": any(scheme.get("input_activations") for scheme in schemes),
            "quantised embeddings": any("Embedding" in scheme["targets"] for scheme in schemes),
            "a quantised KV cache": quantization.get("kv_cache_scheme"),
            "rotated (transformed) weights": quantization.get("transform_config"),
            "quantised mixture-of-experts models": model.is_moe,
        }
    )
