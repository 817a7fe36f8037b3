"""Import a model whose mHC tensors are already trained. Unlike a plain conversion, this needs torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from vllm_mhc.configs.layout import FORMAT_VERSION, VERSION_KEY, MhcLayout, TensorAudit
from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.errors import CheckpointError
from vllm_mhc.tools.convert.naming import Naming
from vllm_mhc.tools.source import Stored


def trained_layout(config: Mapping[str, Any], naming: Naming, tensors: Mapping[str, Stored]) -> MhcLayout:
    """What the config states comes first; then what the tensors show, and the defaults of their naming."""
    defaults = {VERSION_KEY: FORMAT_VERSION, "hc_sinkhorn_iters": MhcSpec.num_iters, "hc_eps": MhcSpec.hc_eps}
    keys = {**defaults, "hc_mult": _streams(config, naming, tensors), **naming.options, **config}
    if "hc_transpose_res" not in keys:
        raise CheckpointError(
            f"{naming.scheme} names do not settle how the mixing matrix C was applied. Pass --orientation transposed "
            "for x'[i] = sum_j C[j,i] x[j], as in DeepSeek-V4, or --orientation direct for x'[i] = sum_j C[i,j] x[j]"
        )
    has_head = any(".hc_head." in name for name in naming.mhc)
    if not has_head and "hc_exit" not in keys:
        raise CheckpointError("there are no tensors for a learned exit; pass --exit mean if the streams are averaged")
    return MhcLayout.from_config(keys)


def _streams(config: Mapping[str, Any], naming: Naming, tensors: Mapping[str, Stored]) -> int | None:
    hidden = config.get("hidden_size")
    for name, (source, *_) in naming.mhc.items():
        shape = tensors[source].shape
        if name.endswith(".fn") and len(shape) == 2 and isinstance(hidden, int) and hidden > 0:
            return shape[0 if naming.transposed_fn else 1] // hidden
    return None


def read_mhc_tensors(naming: Naming, tensors: Mapping[str, Stored], layout: MhcLayout) -> dict[str, torch.Tensor]:
    """Checked, in fp32 and under our names."""
    audit, result = TensorAudit(layout), {}
    for name, sources in naming.mhc.items():
        parts = [_read(tensors[source].shard, source) for source in sources]
        tensor = parts[0] if len(parts) == 1 else torch.cat([part.flatten() for part in parts])
        if naming.transposed_fn and name.endswith(".fn") and tensor.dim() == 2:
            tensor = tensor.T
        try:
            audit.check(name, tensor)
        except CheckpointError as error:
            raise CheckpointError(f"{error} (read from {', '.join(sources)})") from None
        result[name] = tensor.float().contiguous()
    audit.require()
    return result


def _read(shard: Path, name: str) -> torch.Tensor:
    with safe_open(shard, framework="pt") as file:
        return file.get_tensor(name).clone()


def rewrite_shard(shard: Path, names: Mapping[str, str], target: Path) -> None:
    """Write the tensors in `names`, each under the name that it maps to."""
    target.touch()
    mode = target.stat().st_mode
    try:
        with safe_open(shard, framework="pt") as file:
            save_file({ours: file.get_tensor(name) for name, ours in names.items()}, target, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {target.name}: {error}") from None
    target.chmod(mode)  # safetensors makes its files private, whatever the umask
