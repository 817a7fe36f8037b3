"""PEFT saves only what its config names, so mHC weights that train outside of it would be lost."""

import torch
from torch import nn

from vllm_mhc.configs.layout import HEAD, SITES
from vllm_mhc.nn.modules import MhcModule

MHC_MODULES = [*SITES, HEAD]  # for `modules_to_save`


def refuse_unsaved_training(model: nn.Module) -> None:
    if not torch.is_grad_enabled() or not getattr(model, "peft_config", None):
        return
    for name, module in model.named_modules():
        is_unsaved = isinstance(module, MhcModule) and ".modules_to_save." not in name
        if is_unsaved and any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
            raise ValueError(
                f"{name} is being trained, but the adapter would be saved without it. Do not unfreeze it yourself: "
                f"write modules_to_save={MHC_MODULES} in the adapter's config"
            )
