"""Import a model whose mHC tensors are already trained."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from vllm_mhc.configs.layout import VERSION_KEY, is_mhc_key
from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.errors import CheckpointError
from vllm_mhc.hf.audit import TensorAudit
from vllm_mhc.tools.convert.naming import Naming
from vllm_mhc.tools.source import Stored


def trained_keys(
    config: Mapping[str, Any], hidden: int, naming: Naming, tensors: Mapping[str, Stored]
) -> dict[str, Any]:
    """The mHC keys: what the config states comes first, then what the tensors show and what their naming implies."""
    defaults = {"hc_sinkhorn_iters": MhcSpec.num_iters, "hc_eps": MhcSpec.hc_eps}
    keys = {**defaults, "hc_mult": _streams(hidden, naming, tensors), **naming.options, **config}
    if "hc_transpose_res" not in keys and VERSION_KEY not in keys:  # our own format has a default
        raise CheckpointError(
            f"{naming.scheme} names do not settle how the mixing matrix C was applied. Pass --orientation transposed "
            "for x'[i] = sum_j C[j,i] x[j], as in DeepSeek-V4, or --orientation direct for x'[i] = sum_j C[i,j] x[j]"
        )
    has_head = any(".hc_head." in name for name in naming.mhc)
    if not has_head and "hc_exit" not in keys:
        raise CheckpointError("there are no tensors for a learned exit; pass --exit mean if the streams are averaged")
    return {key: value for key, value in keys.items() if is_mhc_key(key)}


def _streams(hidden: int, naming: Naming, tensors: Mapping[str, Stored]) -> int | None:
    for name, (source, *_) in naming.mhc.items():
        shape = tensors[source].shape
        if name.endswith(".fn") and len(shape) == 2:
            return shape[0 if naming.transposed_fn else 1] // hidden
    return None


def read_mhc_tensors(naming: Naming, tensors: Mapping[str, Stored], audit: TensorAudit) -> dict[str, torch.Tensor]:
    """Checked, in fp32 and under our names."""
    result = {}
    for name, sources in naming.mhc.items():
        parts = [_read(tensors[source].shard, source) for source in sources]
        tensor = parts[0] if len(parts) == 1 else torch.cat([part.flatten() for part in parts])
        if naming.transposed_fn and name.endswith(".fn") and tensor.dim() == 2:
            tensor = tensor.T
        try:
            place = audit.check(name, tensor)
        except CheckpointError as error:
            raise CheckpointError(f"{error} (read from {', '.join(sources)})") from None
        result[place or name] = tensor.float().contiguous()  # a draft block's have no place, and keep their names
    return result


def _read(shard: Path, name: str) -> torch.Tensor:
    with safe_open(shard, framework="pt") as file:
        return file.get_tensor(name).clone()
