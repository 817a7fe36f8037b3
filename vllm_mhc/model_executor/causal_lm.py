"""Turns one of vLLM's causal LM classes into its mHC twin, with a strict loader."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from vllm_mhc.configs.layout import TensorAudit, is_mhc_tensor
from vllm_mhc.errors import CheckpointError
from vllm_mhc.model_executor.decoder import MhcDecoder
from vllm_mhc.model_executor.support import require_supported

NamedTensors = Iterable[tuple[str, Tensor]]


def decoder_for(inner_model: type, loop: type[MhcDecoder] = MhcDecoder) -> type[MhcDecoder]:
    """A backbone's inner model class, running our loop."""
    return type(f"Mhc{inner_model.__name__}", (loop, inner_model), {})


def _require_backbone(parameters: Iterable[str], loaded: set[str]) -> None:
    """vLLM's own check exempts linear layers and experts."""

    def short(name: str) -> str:
        return name.replace(".routed_experts", "")  # which vLLM 0.30 leaves out of the names that it reports

    missing = {short(name) for name in parameters if name.endswith(("weight", ".bias"))} - set(map(short, loaded))
    if missing:
        raise CheckpointError(f"the checkpoint lacks tensors for {', '.join(sorted(missing)[:5])}")


class MhcCausalLM:
    """Goes before a backbone's `...ForCausalLM`, which keeps its head, LoRA, quantisation and MoE support."""

    model_cls: ClassVar[type[MhcDecoder]]
    # What the backbone's transformers model does by default, where vLLM's needs to be told.
    config_defaults: ClassVar[dict[str, Any]] = {}

    config: Any
    named_parameters: Any
    training: bool

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        layout = require_supported(vllm_config)
        for key, value in self.config_defaults.items():
            vars(vllm_config.model_config.hf_config).setdefault(key, value)
        # Most of these classes name their inner model outright, so ours stands in for it while they are built.
        inner_model = self.model_cls.__bases__[-1]
        with mock.patch(f"{inner_model.__module__}.{inner_model.__name__}", self.model_cls):
            super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        self._mhc_layout = layout
        self._mhc_model_config = vllm_config.model_config

    def checkpoint_name(self, name: str) -> str:
        """Our name for one of the checkpoint's mHC tensors."""
        return name

    def load_weights(self, weights: NamedTensors) -> set[str]:
        parameters = dict(self.named_parameters())
        audit = TensorAudit(self._mhc_layout)
        loaded: set[str] = set()

        def backbone_weights() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if not is_mhc_tensor(name) or self.config.is_draft_tensor(name):
                    yield name, tensor
                    continue
                name = self.checkpoint_name(name)
                audit.check(name, tensor)
                if (parameter := parameters.get(name)) is not None:  # else it is another pipeline stage's
                    getattr(parameter, "weight_loader", default_weight_loader)(parameter, tensor)
                    loaded.add(name)

        try:
            loaded |= super().load_weights(backbone_weights())  # type: ignore[misc]
        except SafetensorError:
            self._name_damaged_shard()
            raise
        # vLLM calls eval() after the first load. Later calls are updates, which RL trainers send in parts.
        if self.training:
            audit.require(filter(is_mhc_tensor, parameters))
            if self._mhc_model_config.quantization is None:
                _require_backbone(parameters, loaded)
        return loaded

    def _name_damaged_shard(self) -> None:
        """safetensors says what is wrong with a file, but not which file."""
        model, revision = self._mhc_model_config.model, self._mhc_model_config.revision
        folder = model if Path(model).is_dir() else snapshot_download(model, revision=revision, local_files_only=True)
        for shard in sorted(Path(folder).glob("*.safetensors")):
            try:
                safe_open(shard, "pt")
            except SafetensorError as error:
                raise CheckpointError(f"{shard} is truncated or damaged: {error}") from error
