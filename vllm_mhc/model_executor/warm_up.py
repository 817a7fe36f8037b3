"""Chooses, compiles and checks a model's backend while it loads, so that none of that happens in a graph capture."""

from typing import Any

import torch

from vllm_mhc import ops
from vllm_mhc.configs.spec import MhcSpec


def warm_up_for(vllm_config: Any, streams: int, hidden: int, device: torch.device | str, spec: MhcSpec) -> str:
    from vllm.config import CUDAGraphMode

    model = vllm_config.model_config
    has_graphs = vllm_config.compilation_config.cudagraph_mode not in (None, CUDAGraphMode.NONE)
    # Sleep mode loads a model inside a memory pool, and a capture begins by emptying torch's cache of memory.
    return ops.warm_up(streams, hidden, model.dtype, device, spec, graphs=has_graphs and not model.enable_sleep_mode)
