"""The released models that carry hyper-connections. Cheap to import: it runs in every vLLM process."""

from typing import Any, NamedTuple

from vllm_mhc.errors import CheckpointError


class Family(NamedTuple):
    name: str
    architectures: tuple[str, ...]
    switch: str | None = None  # the config key by which a checkpoint can turn its hyper-connections off


V4 = Family("DeepSeek-V4", ("DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration"))
V41 = Family("DeepSeek-V4.1", ("DeepseekV41ForCausalLM",))
GLM = Family("GLM5-next", ("Glm5NextForCausalLM", "Glm5NextForConditionalGeneration"), "mhc")
HY = Family("HY-V4", ("HYV4ForCausalLM", "HYV4VLForConditionalGeneration"), "enable_ihc")
FAMILIES = (V4, V41, GLM, HY)

# By the start of the architecture's name.
_REFUSED = {
    "Qwen4": "Qwen4's hyper-connections have low-rank gates, one per channel, which the mHC operators cannot express",
    "HYV4Flash": "HY-V4-Flash runs its hyper-connections in kernels of its own, which vllm-mhc does not replace",
}


def find_family(model_config: Any) -> Family:
    """Raises CheckpointError, saying why, for a model that the opt-in does not cover."""
    model, architectures = model_config.model, model_config.architectures
    for family in FAMILIES:
        is_on = family.switch is None or getattr(model_config.hf_text_config, family.switch, True)
        if is_on and set(architectures) & set(family.architectures):
            return family
    drop = "serve it without --plugin mhc or vllm_mhc.enable()"
    for prefix, reason in _REFUSED.items():
        if any(name.startswith(prefix) for name in architectures):
            raise CheckpointError(f"{model}: {reason}; {drop}")
    raise CheckpointError(
        f"{model} ({', '.join(architectures)}) has no mHC weights. "
        f"Give it some with `vllm-mhc convert SOURCE DEST` and serve DEST, or {drop}"
    )
