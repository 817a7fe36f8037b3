"""Backbones whose residual a quantiser has rotated, as QuaRot and SpinQuant do.

The streams are then rotated too, so an mHC projection that was trained before the rotation reads the wrong axes.
"""

from collections.abc import Mapping
from typing import Any

# In config.json: true if the projections are for the rotated streams. Tensors cannot show that.
ROTATED_KEY = "mhc_rotated"


def modelslim_rotation_file(description: Mapping[str, Any]) -> str | None:
    """Where the matrix is, from ModelSlim's quant_model_description.json."""
    return description.get("optional", {}).get("quarot", {}).get("rotation_map", {}).get("global_rotation")


def is_rotated(description: Mapping[str, Any], quantization_config: Mapping[str, Any] | None) -> bool:
    """By ModelSlim, or by compressed-tensors, which calls the residual's rotation R1."""
    transforms = (quantization_config or {}).get("transform_config") or {}
    return modelslim_rotation_file(description) is not None or "R1" in transforms.get("config_groups", {})
