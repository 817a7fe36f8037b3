"""Brings mHC projections into the basis of a backbone that a quantiser has rotated."""

from collections.abc import Mapping
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vllm_mhc.configs.rotation import ROTATED_KEY, is_rotated, modelslim_rotation_file
from vllm_mhc.errors import CheckpointError
from vllm_mhc.tools.source import Source


def match_rotation(origin: Source, config: Mapping[str, Any], mhc: dict[str, Tensor], hidden: int) -> dict[str, bool]:
    """Rotate the projections in `mhc` if they need it, and return the config keys that say so."""
    description = origin.modelslim_description()
    if not is_rotated(description, config.get("quantization_config")):
        if config.get(ROTATED_KEY) is not None:
            raise CheckpointError(f"{ROTATED_KEY} is set, but no quantiser has rotated this backbone")
        return {}
    trained = [name for name, tensor in mhc.items() if name.endswith("fn") and tensor.any()]
    if trained and config.get(ROTATED_KEY) is None:
        raise CheckpointError(
            "a quantiser has rotated this backbone's residual. If the mHC tensors are as they were trained, pass "
            f"--set {ROTATED_KEY}=false to have them rotated too; if it has rotated them, pass --set {ROTATED_KEY}=true"
        )
    if trained and not config[ROTATED_KEY]:
        rotation = _read_rotation(origin, modelslim_rotation_file(description), hidden)
        for name in trained:  # each stream is now x @ rotation
            mhc[name] = (mhc[name].unflatten(1, (-1, hidden)).double() @ rotation).flatten(1).float()
    return {ROTATED_KEY: True}


def _read_rotation(origin: Source, file: str | None, hidden: int) -> Tensor:
    if file is None:
        raise CheckpointError("the mHC tensors cannot be rotated, as the checkpoint does not store its rotation")
    try:
        rotation = load_file(origin.file(file))["global_rotation"].double()
    except (SafetensorError, OSError, KeyError) as error:
        raise CheckpointError(f"cannot read global_rotation from {file}: {error!r}") from None
    if rotation.shape != (hidden, hidden) or not torch.allclose(rotation.norm(dim=0), rotation.new_ones(()), atol=0.02):
        raise CheckpointError(f"global_rotation in {file} is not a rotation of {hidden} dimensions")
    return rotation
