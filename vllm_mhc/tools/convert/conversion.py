"""Write an mHC checkpoint from a plain model, or from one whose mHC tensors were trained elsewhere.

The plain path copies shards as files and imports neither torch nor transformers, so it costs about as much as `cp`.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save
from tqdm import tqdm

from vllm_mhc.configs.initial import EXACT_HC_EPS, initial_tensors
from vllm_mhc.configs.layout import FORMAT_VERSION, VERSION_KEY, MhcLayout, is_mhc_key
from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.errors import CheckpointError
from vllm_mhc.tools.convert.backbone import check_backbone_tensors, find_backbone, require_causal_lm
from vllm_mhc.tools.convert.destination import require_absent, staged
from vllm_mhc.tools.convert.naming import Naming, recognise
from vllm_mhc.tools.source import CONFIG, INDEX, Source, Stored

DEFAULT_STREAMS = 4
# These point transformers at code, weights or a folder other than the checkpoint's own.
_DROPPED_KEYS = ("auto_map", "transformers_weights", "_name_or_path")


class Converted(NamedTuple):
    layout: MhcLayout
    scheme: str | None  # whose names the trained mHC tensors had; None if they are new


class _Shard(NamedTuple):
    names: list[str]
    size: int
    write: Callable[[Path], object]


def convert(
    source: str | Path, dest: str | Path, overrides: Mapping[str, Any] | None = None, revision: str | None = None
) -> Converted:
    """`overrides` are config keys, such as `hc_mult` and `hc_exit`, that replace the source's own."""
    dest, overrides = Path(dest).expanduser(), overrides or {}
    require_absent(dest)
    origin = Source(str(source), revision)
    config = {**origin.config, **overrides}
    backbone = find_backbone(config)
    tensors = origin.tensors()
    shapes = {name: stored.shape for name, stored in tensors.items()}
    if naming := recognise(shapes):
        layout, mhc = _trained(config, naming, tensors)
        names = naming.backbone_names(shapes)
    else:
        require_causal_lm(config, backbone)
        layout = _fresh_layout(origin.config, overrides)
        mhc, names = initial_tensors(layout), {name: name for name in tensors}
    has_drafts = bool(config.get("num_nextn_predict_layers") or config.get("num_mtp_layers"))
    check_backbone_tensors({ours: shapes[name] for name, ours in names.items()}, layout, has_drafts)

    config = {key: value for key, value in config.items() if key not in _DROPPED_KEYS and not is_mhc_key(key)}
    config |= {"model_type": backbone.mhc_model_type, "architectures": [backbone.mhc_architecture]}
    shards = [*_backbone_shards(tensors, names), _mhc_shard(mhc)]
    side_files = origin.side_files()
    with staged(dest, sum(shard.size for shard in shards)) as folder:
        for path in side_files:
            target = folder / path.relative_to(origin.folder)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
        _write_shards(shards, folder)
        _write_json(config | layout.config_keys(), folder / CONFIG)
    return Converted(layout, naming.scheme if naming else None)


def _fresh_layout(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> MhcLayout:
    if key := next(filter(is_mhc_key, config), None):
        raise CheckpointError(f"config.json sets {key}, but there are no mHC tensors under names known here")
    defaults = {"hc_mult": DEFAULT_STREAMS, "hc_sinkhorn_iters": MhcSpec.num_iters, "hc_eps": EXACT_HC_EPS}
    layout = MhcLayout.from_config({VERSION_KEY: FORMAT_VERSION, **defaults, **config, **overrides})
    for key in ("hc_eps", "hc_pre_eps", "hc_post_eps", "hc_post_scale", "hc_res_clamp"):
        if key in overrides:
            raise CheckpointError(f"{key} cannot be set for a plain model: the result might be another function")
    return layout


def _trained(
    config: Mapping[str, Any], naming: Naming, tensors: Mapping[str, Stored]
) -> tuple[MhcLayout, dict[str, NDArray[np.float32]]]:
    from vllm_mhc.tools.convert.trained import read_mhc_tensors, trained_layout

    layout = trained_layout(config, naming, tensors)
    return layout, {name: tensor.numpy() for name, tensor in read_mhc_tensors(naming, tensors, layout).items()}


def _backbone_shards(tensors: Mapping[str, Stored], names: Mapping[str, str]) -> list[_Shard]:
    held: dict[Path, list[str]] = defaultdict(list)
    for name, stored in tensors.items():
        held[stored.shard].append(name)
    shards = []
    for path, theirs in held.items():
        kept = {name: names[name] for name in theirs if name in names}
        write: Callable[[Path], object] = partial(shutil.copyfile, path)
        if list(kept.values()) != theirs:
            from vllm_mhc.tools.convert.trained import rewrite_shard

            write = partial(rewrite_shard, path, kept)
        if kept:
            shards.append(_Shard(list(kept.values()), path.stat().st_size, write))
    return shards


def _mhc_shard(tensors: dict[str, NDArray[np.float32]]) -> _Shard:
    size = sum(tensor.nbytes for tensor in tensors.values())
    return _Shard(list(tensors), size, lambda target: target.write_bytes(save(tensors, {"format": "pt"})))


def _write_shards(shards: list[_Shard], folder: Path) -> None:
    weight_map: dict[str, str] = {}
    total = sum(shard.size for shard in shards)
    with tqdm(total=total, desc="Converting", unit="B", unit_scale=True) as progress:
        for number, shard in enumerate(shards, 1):
            file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            shard.write(folder / file)
            weight_map |= dict.fromkeys(shard.names, file)
            progress.update(shard.size)
    _write_json({"metadata": {"total_size": total}, "weight_map": weight_map}, folder / INDEX)


def _write_json(value: Mapping[str, Any], path: Path) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
