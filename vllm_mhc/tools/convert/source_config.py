"""Reads the source's config as transformers does, with the user's overrides, each of which must have an effect."""

from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from vllm_mhc.configs.layout import is_mhc_key
from vllm_mhc.configs.model_types import PREFIX, is_our_model_type
from vllm_mhc.errors import CheckpointError
from vllm_mhc.hf.backbone import Backbone
from vllm_mhc.hf.config import build_config

# These point transformers at code, weights or a folder other than the checkpoint's own.
_DROPPED_KEYS = ("auto_map", "transformers_weights", "_name_or_path")


def _model_type(config: Mapping[str, Any]) -> str:
    model_type = str(config.get("model_type"))
    return "ministral" if model_type == "mistral" and "layer_types" in config else model_type  # as AutoConfig has it


def find_backbone(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> Backbone:
    own_type, model_type = _model_type(stored), _model_type({**stored, **overrides})
    if is_our_model_type(model_type):
        raise CheckpointError(f"this is already an mHC checkpoint (model_type {model_type}); serve it as it is")
    backbone = Backbone.named(model_type)
    own_type = own_type.removeprefix(PREFIX)
    if own_type in CONFIG_MAPPING and CONFIG_MAPPING[own_type] is not backbone.config_class:
        raise CheckpointError(
            f"transformers runs this model as {own_type}, and as {model_type} it would be another function. "
            "Convert it without those --set options"
        )
    return backbone


def backbone_keys(backbone: Backbone, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The source's config.json with the overrides, less its mHC keys and what would lead elsewhere."""
    keys = {key: value for key, value in {**stored, **overrides}.items() if not is_mhc_key(key)}
    keys = {key: value for key, value in keys.items() if key not in _DROPPED_KEYS} | {"model_type": backbone.model_type}
    config = build_config(backbone.config_class, keys)
    unread = [key for key in backbone.unread(keys) if key in vars(config)]
    for key, value in overrides.items():
        if is_mhc_key(key) or key == "model_type" or (value is None and key in stored):
            continue
        if key in unread or key not in keys or _has_no_effect(backbone, keys, key, config):
            raise CheckpointError(f"--set {key} would change nothing: {backbone.model_type} does not read it here")
    is_foreign = _model_type(stored).removeprefix(PREFIX) not in CONFIG_MAPPING
    if is_foreign and (ignored := [key for key in unread if keys[key] is not None]):
        raise CheckpointError(
            f"config.json sets {', '.join(ignored)}, which {backbone.model_type} would ignore. "
            "If the model computes the same without such a key, pass --set KEY=null"
        )
    return keys


def _has_no_effect(backbone: Backbone, keys: Mapping[str, Any], key: str, config: PreTrainedConfig) -> bool:
    """As an old name has beside the new one, such as rope_theta beside rope_parameters."""
    if hasattr(config, key):
        return False
    return (
        build_config(backbone.config_class, {other: keys[other] for other in keys if other != key}).to_dict()
        == config.to_dict()
    )


def require_causal_lm(keys: Mapping[str, Any], backbone: Backbone) -> None:
    expected = [backbone.model_class.__name__]
    architectures = keys.get("architectures") or expected
    if backbone.model_type == "ministral" and architectures == ["MistralForCausalLM"]:  # see _model_type
        return
    if str(architectures).lower() != str(expected).lower():  # early Llama configs have LLaMAForCausalLM
        raise CheckpointError(f"config.json: architectures is {architectures!r}; expected {expected}")
