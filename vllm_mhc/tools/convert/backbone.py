"""Which backbone a source is, and whether it is nothing but that backbone."""

import re
from collections.abc import Mapping
from typing import Any

from vllm_mhc.configs.backbones import ARCHITECTURES, BACKBONES, Backbone
from vllm_mhc.configs.layout import MhcLayout
from vllm_mhc.errors import CheckpointError

_OUTSIDE_LAYERS = ("model.embed_tokens.", "model.norm.", "model.rotary_emb.", "lm_head.")
_NORMS = ("input_layernorm", "post_attention_layernorm")
_BLOCKS = ("self_attn", "mlp")
_LAYER_PART = re.compile(r"model\.layers\.(\d+)\.([^.]+)")


def find_backbone(config: Mapping[str, Any]) -> Backbone:
    model_type = str(config.get("model_type"))
    if model_type in ARCHITECTURES:
        raise CheckpointError(f"this is already an mHC checkpoint (model_type {model_type}); serve it as it is")
    if model_type == "mistral" and "layer_types" in config:
        model_type = "ministral"  # as transformers reads it
    if model_type not in BACKBONES:
        raise CheckpointError(
            f"config.json: model_type {model_type!r} is not a supported backbone; those are {', '.join(BACKBONES)}"
        )
    return BACKBONES[model_type]


def require_causal_lm(config: Mapping[str, Any], backbone: Backbone) -> None:
    architectures = config.get("architectures") or [backbone.architecture]
    if architectures not in ([backbone.architecture], ["LLaMAForCausalLM"]):
        raise CheckpointError(f"config.json: architectures is {architectures!r}; expected {[backbone.architecture]}")


def check_backbone_tensors(shapes: Mapping[str, tuple[int, ...]], layout: MhcLayout, has_drafts: bool) -> None:
    """A tensor that the backbone has no place for would be ignored, and the result would be another model.

    `has_drafts` allows layers past the last, where DeepSeek-V3 stores its multi-token prediction blocks.
    """
    parts = set()
    for name in shapes:
        if match := _LAYER_PART.match(name):
            parts.add(match[0])
            is_draft = int(match[1]) >= layout.layers
            if is_draft and not has_drafts:
                raise CheckpointError(f"there is a tensor {name}, though num_hidden_layers is {layout.layers}")
            if is_draft or match[2] in (*_BLOCKS, *_NORMS):
                continue
        if not name.startswith(_OUTSIDE_LAYERS):
            raise CheckpointError(f"tensor {name} belongs neither to the backbone nor to an mHC layout known here")
    for layer in (f"model.layers.{index}" for index in range(layout.layers)):
        for part in (f"{layer}.{part}" for part in (*_BLOCKS, *_NORMS)):
            if part not in parts:
                raise CheckpointError(f"there is no tensor for {part}, though num_hidden_layers is {layout.layers}")
    if (shape := shapes.get("model.norm.weight")) != (layout.hidden,):
        found = "is missing" if shape is None else f"has shape {shape}"
        raise CheckpointError(f"model.norm.weight {found}, and hidden_size is {layout.hidden}")
