"""The checkpoint to convert: a folder, or a hub repo of which only the needed files are downloaded."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from vllm_mhc.errors import CheckpointError
from vllm_mhc.tools.json_text import parse_object

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
_SINGLE_SHARD = "model.safetensors"
_INDEXES = (INDEX, "quant_model_weights.safetensors.index.json")  # the second is ModelSlim's, for Ascend

QUANTISATION_FILES = (
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "quant_model_description.json",
)
_ADAPTER = "adapter_config.json"

# A list of what to keep, because other files can bypass mHC: remote model code, params.json, other weight formats.
_SIDE_FILES = (
    *("tokeniz*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("tekken.json", "tiktoken.model", "*piece*.model"),
    *("chat_template.*", "additional_chat_templates/*", "generation_config.json"),
    *QUANTISATION_FILES,
    *("LICENSE*", "NOTICE*", "USE_POLICY*"),
)


class Stored(NamedTuple):
    shard: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it


class Source:
    """Reads the config at once, so that a model can be refused before its weights are downloaded."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.folder = Path(name).expanduser()
        self._on_hub = not self.folder.exists()
        self._revision = revision
        if revision and not self._on_hub:
            raise CheckpointError(f"--revision is for hub repos, but {name} is a local path")
        self._fetch([CONFIG])
        if not (self.folder / CONFIG).is_file():
            raise CheckpointError(f"{name} is not a model folder in transformers' format: it has no {CONFIG}")
        self.config = parse_object((self.folder / CONFIG).read_bytes(), CONFIG)

    def _fetch(self, patterns: Sequence[str]) -> None:
        if not self._on_hub:
            return
        from huggingface_hub import snapshot_download

        try:
            self.folder = Path(snapshot_download(self.name, revision=self._revision, allow_patterns=list(patterns)))
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"{self.name} is not a folder, and fetching it from the hub failed: {error}"
            ) from None
        self._revision = self.folder.name  # the commit, so that every file comes from the same one

    def side_files(self) -> list[Path]:
        """The tokenizer, chat template, generation defaults, quantisation settings and licence."""
        self._fetch(_SIDE_FILES)
        return sorted({path for pattern in _SIDE_FILES for path in self.folder.glob(pattern) if not path.is_dir()})

    def tensors(self) -> dict[str, Stored]:
        """Where each tensor is. Only the shards' headers are read."""
        self._fetch([_ADAPTER])
        if (self.folder / _ADAPTER).exists():
            raise CheckpointError(
                f"{self.name} holds a PEFT adapter ({_ADAPTER}), which transformers applies as it loads the model. "
                "Merge it with merge_and_unload() and save the result"
            )
        if chosen := self.config.get("transformers_weights"):  # transformers then reads no other file
            self._fetch([glob.escape(_inside_folder(chosen, CONFIG))])
            return self._indexed_tensors(chosen) if chosen.endswith(".json") else _read_headers([self.folder / chosen])
        self._fetch([_SINGLE_SHARD, *_INDEXES])
        if (self.folder / _SINGLE_SHARD).exists():  # transformers also prefers it to an index
            return _read_headers([self.folder / _SINGLE_SHARD])
        for index in _INDEXES:
            if (self.folder / index).exists():
                return self._indexed_tensors(index)
        raise CheckpointError(
            f"{self.name} has neither {_SINGLE_SHARD} nor {INDEX}. "
            "If its weights are in another format, load it in transformers and call save_pretrained"
        )

    def _indexed_tensors(self, index: str) -> dict[str, Stored]:
        weight_map = parse_object((self.folder / index).read_bytes(), index).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise CheckpointError(f"{index} has no weight_map")
        shards = sorted({_inside_folder(shard, index) for shard in weight_map.values()})
        self._fetch([glob.escape(shard) for shard in shards])
        tensors = _read_headers([self.folder / shard for shard in shards])
        for name, shard in weight_map.items():
            if name not in tensors:
                raise CheckpointError(f"{index} puts {name} in {shard}, but no shard holds it")
        return tensors


def _inside_folder(file: object, origin: str) -> str:
    if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
        raise CheckpointError(f"{origin} names {file!r}, which is not a file inside the model's folder")
    return file


def _read_headers(shards: list[Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for shard in shards:
        try:
            with safe_open(shard, framework="numpy") as file:
                views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                held = {name: Stored(shard, tuple(view.get_shape()), view.get_dtype()) for name, view in views.items()}
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{shard} is missing, truncated or not a safetensors file: {error}") from None
        for name, stored in held.items():
            if name in tensors:
                raise CheckpointError(f"{name} is in both {tensors[name].shard.name} and {shard.name}")
            tensors[name] = stored
    return tensors
