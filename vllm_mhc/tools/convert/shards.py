"""Writes the new checkpoint's weights, one shard in memory at most."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from vllm_mhc.tools.json_text import write_object
from vllm_mhc.tools.source import INDEX, Stored


class Shard(NamedTuple):
    names: list[str]
    size: int
    write: Callable[[Path], object]


def backbone_shards(tensors: Mapping[str, Stored], names: Mapping[str, str]) -> list[Shard]:
    """The tensors in `names`, each under the name that it maps to. A shard that does not change is copied."""
    held: dict[Path, list[str]] = defaultdict(list)
    for name, stored in tensors.items():
        held[stored.shard].append(name)
    shards = []
    for path, theirs in held.items():
        if kept := {name: names[name] for name in theirs if name in names}:
            write = partial(shutil.copyfile, path) if list(kept.values()) == theirs else partial(_rewrite, path, kept)
            shards.append(Shard(list(kept.values()), path.stat().st_size, write))
    return shards


def new_shard(tensors: dict[str, Tensor]) -> Shard:
    return Shard(list(tensors), sum(tensor.nbytes for tensor in tensors.values()), partial(_save, tensors))


def _rewrite(shard: Path, names: Mapping[str, str], target: Path) -> None:
    with safe_open(shard, framework="pt") as file:
        _save({ours: file.get_tensor(name) for name, ours in names.items()}, target)


def _save(tensors: dict[str, Tensor], target: Path) -> None:
    target.touch()
    mode = target.stat().st_mode
    try:
        save_file(tensors, target, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {target.name}: {error}") from None
    target.chmod(mode)  # safetensors makes its files private, whatever the umask


def write_shards(shards: list[Shard], folder: Path) -> None:
    weight_map: dict[str, str] = {}
    total = sum(shard.size for shard in shards)
    with tqdm(total=total, desc="Converting", unit="B", unit_scale=True) as progress:
        for number, shard in enumerate(shards, 1):
            file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            shard.write(folder / file)
            weight_map |= dict.fromkeys(shard.names, file)
            progress.update(shard.size)
    write_object({"metadata": {"total_size": total}, "weight_map": weight_map}, folder / INDEX)
