"""MhcLlamaForCausalLM and its siblings: each backbone's own transformers model, with mHC residuals."""

import sys
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from vllm_mhc.configs.backbones import ARCHITECTURES, XING_MODEL_TYPE
from vllm_mhc.configs.classes import CONFIG_CLASSES
from vllm_mhc.configs.initial import initial_tensors
from vllm_mhc.configs.layout import TensorAudit, is_mhc_tensor
from vllm_mhc.errors import CheckpointError
from vllm_mhc.hf.layers import Exit, MhcDecoderLayer


class MhcForCausalLM:
    """Goes before a backbone's `...ForCausalLM`.

    The inner model keeps its class, because transformers converts expert tensors only for classes of its own.
    """

    layer_class: ClassVar[type]
    site_prefix: ClassVar[str]  # of fn, base and scale in the checkpoint

    config: Any
    model: Any
    named_parameters: Any

    def __init__(self, config: Any) -> None:
        layout = config.mhc_layout()
        super().__init__(config)  # type: ignore[call-arg]
        for layer in self.model.layers:
            layer.__class__ = self.layer_class
            layer.add_connections(layout, self.site_prefix)
        self.model.hc_head = Exit(layout)
        self.model.norm.register_forward_pre_hook(self.model.hc_head.before_norm)
        self._no_split_modules = self.model._no_split_modules = {self.layer_class.__name__}
        if not self.model.norm.weight.is_meta:  # built from a config, not about to be loaded
            self.reset_mhc_parameters()

    def mhc_parameters(self) -> dict[str, torch.nn.Parameter]:
        """By their names in the checkpoint."""
        return {name: parameter for name, parameter in self.named_parameters() if is_mhc_tensor(name)}

    @torch.no_grad()
    def reset_mhc_parameters(self) -> None:
        """Give them the values of a fresh conversion."""
        values = initial_tensors(self.config.mhc_layout())
        for name, parameter in self.mhc_parameters().items():
            parameter.copy_(torch.from_numpy(values[self._our_name(name)]))

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        # Saving one file over a converted checkpoint deletes its shards but not their index, which vLLM would follow.
        folder = Path(save_directory)
        if (folder / SAFE_WEIGHTS_NAME).exists() and not any(folder.glob("model-*-of-*.safetensors")):
            (folder / SAFE_WEIGHTS_INDEX_NAME).unlink(missing_ok=True)

    def _our_name(self, name: str) -> str:
        return name.replace(f"_hc.{self.site_prefix}", "_hc.")

    # transformers only warns about missing and surplus tensors. Unlike from_pretrained's result, this step also
    # sees those of a base model that is loaded through an adapter.
    @classmethod
    def _finalize_model_loading(cls, model: "MhcForCausalLM", load_config: Any, loading_info: Any) -> Any:
        model._audit_mhc_tensors(loading_info)
        loading_info = super()._finalize_model_loading(model, load_config, loading_info)  # type: ignore[misc]
        if missing := sorted(loading_info.missing_keys):
            raise CheckpointError(f"the checkpoint lacks tensors for {', '.join(missing[:5])}")
        return loading_info

    def _audit_mhc_tensors(self, loading_info: Any) -> None:
        audit = TensorAudit(self.config.mhc_layout())
        for name in sorted(loading_info.unexpected_keys):
            if is_mhc_tensor(name) and not self.config.is_draft_tensor(name):
                raise audit.unexpected(name)
        stored_shapes = {name: shape for name, shape, _ in loading_info.mismatched_keys}
        for name, parameter in self.mhc_parameters().items():
            if name not in loading_info.missing_keys:
                stored = torch.empty(stored_shapes[name], device="meta") if name in stored_shapes else parameter
                audit.check(self._our_name(name), stored)
        audit.require()


def _model_class(model_type: str) -> type[PreTrainedModel]:
    config_class = CONFIG_CLASSES[model_type]
    backbone = config_class.backbone
    base = getattr(transformers, backbone.architecture)
    base_layer = getattr(sys.modules[base.__module__], f"{backbone.prefix}DecoderLayer")
    members = {
        "config_class": config_class,
        "layer_class": _named_class(
            ARCHITECTURES[model_type].replace("ForCausalLM", "DecoderLayer"), MhcDecoderLayer, base_layer
        ),
        "site_prefix": "hc_" if model_type == XING_MODEL_TYPE else "",
        "_keep_in_fp32_modules_strict": [*(base._keep_in_fp32_modules_strict or ()), "attn_hc", "ffn_hc", "hc_head"],
        # transformers answers this by searching the source file of the class.
        "_can_set_experts_implementation": base._can_set_experts_implementation,
    }
    return _named_class(ARCHITECTURES[model_type], MhcForCausalLM, base, **members)


def _named_class(name: str, *bases: type, **members: object) -> Any:
    # pickle finds a class by its name in this module.
    globals()[name] = type(name, bases, {"__module__": __name__, **members})
    return globals()[name]


# By the model type on disk.
MODEL_CLASSES = {model_type: _model_class(model_type) for model_type in CONFIG_CLASSES}
