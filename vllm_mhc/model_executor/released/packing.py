"""Packs a released model's phi once it is loaded. The copies follow any later reload by themselves."""

from typing import Any

import torch
from torch import nn

from vllm_mhc import ops
from vllm_mhc.model_executor.released.families import find_family, read_maths


def pack_model(model: nn.Module, model_config: Any) -> None:
    config = model_config.hf_text_config
    streams, spec = read_maths(find_family(model_config), config)
    shapes = [(rows, streams * config.hidden_size) for rows in (spec.num_logits(streams), streams)]
    for name, parameter in model.named_parameters():
        if "hc_" in name and parameter.shape in shapes and parameter.dtype == torch.float32:
            ops.pack(parameter, streams, model_config.dtype, spec)


def pack_after_loading(worker: Any) -> None:
    """Only this worker is changed, and only on a CPU: elsewhere a phi that is on the CPU has been offloaded."""
    if worker.vllm_config.device_config.device_type != "cpu":
        return
    load_model = worker.load_model

    def load_and_pack(*args: Any, **kwargs: Any) -> None:
        load_model(*args, **kwargs)
        pack_model(worker.get_model(), worker.vllm_config.model_config)

    worker.load_model = load_and_pack
