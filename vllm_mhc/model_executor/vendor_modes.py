"""Modes of vllm-ascend that would run one of our models without its streams, refused by name."""

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_mhc.errors import CheckpointError


def refuse_vendor_modes(vllm_config: VllmConfig) -> None:
    """Both are in its first model runner, the default in 0.30, and need a pipeline."""
    parallel, drafts = vllm_config.parallel_config, vllm_config.speculative_config
    if current_platform.device_type != "npu" or parallel.pipeline_parallel_size == 1:
        return
    if getattr(vllm_config, "use_v2_model_runner", True):  # later releases have no other
        return
    if drafts is not None and drafts.method in ("eagle3", "dspark", "extract_hidden_states"):
        mode, effect = f"{drafts.method} speculative decoding", "puts a loop without mHC in place of the model's"
    elif parallel.use_sequence_parallel_moe:
        mode, effect = "FlashComm1", "cuts off most of the streams that a stage receives"
    else:
        return
    raise CheckpointError(
        f"vllm-mhc does not support {mode} with pipeline parallelism on vllm-ascend's v1 model runner, which {effect}. "
        "Drop one of the two"
    )
