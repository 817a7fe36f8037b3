"""MhcLlamaForCausalLM and its siblings: each backbone's own transformers model, with mHC residuals."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_utils import load_state_dict
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from vllm_mhc.configs.layout import HEAD, SITES, check_mhc_tensor, is_mhc_tensor, missing_tensors, unexpected_tensor
from vllm_mhc.configs.model_types import PREFIX, XING_ARCHITECTURE, XING_MODEL_TYPE
from vllm_mhc.hf.adapters import refuse_unsaved_training
from vllm_mhc.hf.audit import is_left_over
from vllm_mhc.hf.config import MhcConfig
from vllm_mhc.hf.layers import connect
from vllm_mhc.hf.structure import find_structure
from vllm_mhc.nn.modules import MhcModule


class MhcForCausalLM:
    """Goes before a backbone's `...ForCausalLM`."""

    config: Any
    get_submodule: Any
    modules: Any
    named_parameters: Any
    state_dict: Any

    def __init__(self, config: MhcConfig, *args: Any, **kwargs: Any) -> None:
        layout = config.mhc_layout()
        self.mhc_structure = find_structure(config.backbone, config.plain())
        super().__init__(config, *args, **kwargs)  # type: ignore[call-arg]
        connect(decoder := self.get_submodule(self.mhc_structure.decoder), self.mhc_structure, layout)
        decoder.register_forward_pre_hook(self._before_decoding)  # PEFT goes round this model's own hooks
        self._draft_tensors: dict[str, torch.Tensor] = {}  # which transformers has no module for
        for module in self._mhc_modules():
            # As transformers marks its own modules, so that `init_weights` leaves them alone once they have values.
            vars(module)["_is_hf_initialized"] = not next(module.parameters()).is_meta

    def _before_decoding(self, *_: object) -> None:
        refuse_unsaved_training(self)  # type: ignore[arg-type]

    def _mhc_modules(self) -> list[MhcModule]:
        return [module for module in self.modules() if isinstance(module, MhcModule)]

    def initialize_weights(self) -> None:
        """After `to_empty`, and also at the end of a load, which marks the tensors that it has filled."""
        for module in self._mhc_modules():
            if not any(getattr(part, "_is_hf_initialized", False) for part in (module, *module.parameters())):
                module.reset_parameters()
            vars(module)["_is_hf_initialized"] = True
        super().initialize_weights()  # type: ignore[misc]

    def mhc_parameters(self) -> dict[str, torch.nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if is_mhc_tensor(name)}

    def reset_mhc_parameters(self) -> None:
        """Give them the values of a fresh conversion."""
        for module in self._mhc_modules():
            module.reset_parameters()

    def save_pretrained(
        self,
        save_directory: str | Path,
        is_main_process: bool = True,
        state_dict: dict[str, torch.Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if self._draft_tensors:  # an adapter's save leaves them out, like the rest of the model
            state_dict = {**(self.state_dict() if state_dict is None else state_dict), **self._draft_tensors}
        super().save_pretrained(save_directory, is_main_process, state_dict, *args, **kwargs)  # type: ignore[misc]
        # Saving one file over a converted checkpoint deletes its shards but not their index, which vLLM would follow.
        folder = Path(save_directory)
        if (folder / SAFE_WEIGHTS_NAME).exists() and not any(folder.glob("model-*-of-*.safetensors")):
            (folder / SAFE_WEIGHTS_INDEX_NAME).unlink(missing_ok=True)

    def _keep_draft(self, stored: Mapping[str, torch.Tensor], names: set[str]) -> None:
        """Copies, as the file may be saved over. Saving turns the names of mHC tensors back into Xing4.0's."""
        self._draft_tensors |= {name.replace("_hc.hc_", "_hc."): stored[name].clone() for name in sorted(names)}

    @classmethod
    def _load_pretrained_model(
        cls,
        model: "MhcForCausalLM",
        state_dict: Mapping[str, torch.Tensor] | None,
        checkpoint_files: Sequence[str] | None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The last step that sees the tensors as they are stored: loading casts even integers to fp32."""
        for file in checkpoint_files or () if state_dict is None else [None]:
            stored = load_state_dict(file, map_location="meta") if state_dict is None else state_dict
            drafts = set(filter(model.config.is_draft_tensor, stored))
            for name in filter(is_mhc_tensor, stored):
                if name not in drafts:
                    check_mhc_tensor(name, stored[name])
            if drafts:
                model._keep_draft(state_dict or load_state_dict(file), drafts)
        load = super()._load_pretrained_model  # type: ignore[misc]
        return load(model, state_dict, checkpoint_files, *args, **kwargs)

    # transformers only warns about missing and surplus tensors. Unlike from_pretrained's result, this step also
    # sees those of a base model that is loaded through an adapter.
    @classmethod
    def _finalize_model_loading(cls, model: "MhcForCausalLM", load_config: Any, loading_info: Any) -> Any:
        for name, stored_shape, shape in sorted(loading_info.mismatched_keys):
            if is_mhc_tensor(name):
                check_mhc_tensor(name, torch.empty(stored_shape, device="meta"), shape)
        loading_info = super()._finalize_model_loading(model, load_config, loading_info)  # type: ignore[misc]
        for name in sorted(loading_info.unexpected_keys):
            if not is_left_over(model, name, load_config.is_quantized):
                raise unexpected_tensor(name)
        if loading_info.missing_keys:
            raise missing_tensors(sorted(loading_info.missing_keys))
        for name, parameter in model.mhc_parameters().items():
            check_mhc_tensor(name, parameter)
        return loading_info


@cache
def model_class(config_class: type[MhcConfig]) -> type[PreTrainedModel]:
    """Any decoder can be a backbone, so these classes cannot be written out."""
    base, name = config_class.backbone.model_class, config_class.architecture
    members = {
        "__module__": __name__,
        "config_class": config_class,
        "_keep_in_fp32_modules_strict": [*(base._keep_in_fp32_modules_strict or ()), *SITES, HEAD],
        # transformers answers these from the file that a class is in.
        "is_custom_code": base.is_custom_code,
        "_can_set_attn_implementation": base._can_set_attn_implementation,
        "_can_set_experts_implementation": base._can_set_experts_implementation,
    }
    # And it looks up the names that tensors have on disk by the name of the class.
    conversions = get_checkpoint_conversion_mapping(base.__name__)
    if name == XING_ARCHITECTURE:
        conversions = [WeightRenaming(f"{site}.hc_", f"{site}.") for site in SITES]
    if conversions is not None:
        register_checkpoint_conversion_mapping(name, conversions, overwrite=True)
    return type(name, (MhcForCausalLM, base), members)


def __getattr__(name: str) -> type[PreTrainedModel]:
    """pickle and PEFT find a class by its name in this module."""
    registered = {cls.model_type: model.__name__ for cls, model in MODEL_FOR_CAUSAL_LM_MAPPING._extra_content.items()}
    model_types = {
        f"Mhc{model}": PREFIX + kind for kind, model in (MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | registered).items()
    }
    if (model_type := (model_types | {XING_ARCHITECTURE: XING_MODEL_TYPE}).get(name)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return model_class(CONFIG_MAPPING[model_type])
