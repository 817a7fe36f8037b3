"""The released models that carry hyper-connections. Cheap to import: it runs in every vLLM process."""

from typing import Any, NamedTuple

from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.errors import CheckpointError


class Family(NamedTuple):
    name: str
    architectures: tuple[str, ...]
    switch: str | None = None  # the config key by which a checkpoint can turn its hyper-connections off


V4 = Family("DeepSeek-V4", ("DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration"))
V41 = Family("DeepSeek-V4.1", ("DeepseekV41ForCausalLM",))
GLM = Family("GLM5-next", ("Glm5NextForCausalLM", "Glm5NextForConditionalGeneration"), "mhc")
HY = Family(
    "HY-V4",
    (
        "HYV4ForCausalLM",
        "HYV4VLForConditionalGeneration",
        "HYV4FlashForCausalLM",
        "HYV4FlashVLForConditionalGeneration",
    ),
    "enable_ihc",
)
FAMILIES = (V4, V41, GLM, HY)


def find_family(model_config: Any) -> Family:
    """Raises CheckpointError, saying why, for a model that the opt-in does not cover."""
    model, architectures = model_config.model, model_config.hf_config.architectures or ()
    for family in FAMILIES:
        is_on = family.switch is None or getattr(model_config.hf_text_config, family.switch, True)
        if is_on and set(architectures) & set(family.architectures):
            return family
    drop = "serve it without --plugin mhc or vllm_mhc.enable()"
    if any(name.startswith("Qwen4") for name in architectures):
        raise CheckpointError(
            f"{model} is a Qwen4 model, whose hyper-connections have low-rank gates, one per channel. "
            f"The mHC operators cannot express those; {drop}"
        )
    raise CheckpointError(
        f"{model} ({', '.join(architectures)}) has no mHC weights. "
        f"Give it some with `vllm-mhc convert SOURCE DEST` and serve DEST, or {drop}"
    )


def read_maths(family: Family, config: Any) -> tuple[int, MhcSpec]:
    """The number of streams and the variant, from a model's text config."""
    options = {"hc_eps": config.hc_eps, "norm_eps": config.rms_norm_eps}
    if family is HY:
        return config.hc_mult, MhcSpec(
            mix="identity", post_scale=config.hc_magnitude, post_eps=config.hc_eps, **options
        )
    if hasattr(config, "mhc_sinkhorn_iterations") and not hasattr(config, "hc_sinkhorn_iters"):  # GLM in vLLM 0.30
        return config.mhc_num_residual_streams, MhcSpec(num_iters=config.mhc_sinkhorn_iterations, **options)
    return config.hc_mult, MhcSpec(num_iters=config.hc_sinkhorn_iters, delayed_pre=family is V41, **options)
