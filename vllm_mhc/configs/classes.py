"""transformers config classes for our checkpoints: MhcLlamaConfig and so on, one per backbone.

On disk the model type is `mhc_<backbone>`, so that nothing runs the checkpoint as a plain model. In memory it is
the backbone's own, because MLA detection, expert loading and the choice of tokenizer all key on it.
"""

import re
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import TOKENIZER_MAPPING, AutoTokenizer, PreTrainedConfig

from vllm_mhc.configs.backbones import ARCHITECTURES, BACKBONES, XING_MODEL_TYPE, Backbone
from vllm_mhc.configs.layout import FORMAT_VERSION, VERSION_KEY, MhcLayout
from vllm_mhc.configs.xing_tokenizer import Xing4_0Tokenizer
from vllm_mhc.errors import CheckpointError


class MhcConfig:
    """What the config classes share."""

    backbone: Backbone
    num_hidden_layers: int

    def mhc_layout(self) -> MhcLayout:
        """Read afresh on each call, since overrides change a config after it is built."""
        return MhcLayout.from_config(vars(self))

    def is_draft_tensor(self, name: str) -> bool:
        """DeepSeek-V3 stores its multi-token prediction blocks as layers past the last."""
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        drafts = getattr(self, "num_nextn_predict_layers", None) or 0
        return layer is not None and 0 <= int(layer[1]) - self.num_hidden_layers < drafts


class _XingKeys(MhcConfig):
    """Xing4.0 publishes DeepSeek-V4's keys, and fixes its other options in code."""

    def mhc_layout(self) -> MhcLayout:
        keys = dict(vars(self))
        clamp = [keys.pop(f"mhc_h_res_clamp_{end}", None) for end in ("min", "max")]
        if None in clamp:
            raise CheckpointError("config.json: mhc_h_res_clamp_min and mhc_h_res_clamp_max must both be set")
        fixed = {"hc_exit": "mean", "hc_pre_eps": 0, "hc_sinkhorn_start": "exp", "hc_transpose_res": False}
        return MhcLayout.from_config({VERSION_KEY: FORMAT_VERSION, "hc_res_clamp": clamp, **fixed, **keys})


def _config_class(name: str, model_type: str, backbone: Backbone, keys: type[MhcConfig]) -> type[PreTrainedConfig]:
    base = getattr(transformers, f"{backbone.prefix}Config")

    def __init__(self: Any, **kwargs: Any) -> None:
        try:
            base.__init__(self, **kwargs)
        except StrictDataclassError as error:
            raise CheckpointError(f"config.json: {error}") from None
        self.model_type = backbone.model_type
        expected = [ARCHITECTURES[model_type]]
        # vLLM picks the model class by this key alone, so the backbone's own name would bypass mHC.
        if self.architectures and self.architectures != expected:
            raise CheckpointError(
                f"config.json: architectures is {self.architectures!r}; model_type {model_type} calls for {expected}"
            )
        self.architectures = expected

    members = {"__init__": __init__, "__module__": __name__, "model_type": model_type, "backbone": backbone}
    # Configs are pickled on their way to vLLM's workers, and pickle finds a class by its name in this module.
    globals()[name] = config_class = type(name, (keys, base), members)
    # For checkpoints that do not name their tokenizer's class, transformers looks it up by the config's.
    if model_type == XING_MODEL_TYPE:
        AutoTokenizer.register(config_class, Xing4_0Tokenizer, exist_ok=True)
    elif base in TOKENIZER_MAPPING:
        TOKENIZER_MAPPING.register(config_class, TOKENIZER_MAPPING[base], exist_ok=True)
    return config_class


# By the model type on disk.
CONFIG_CLASSES = {
    b.mhc_model_type: _config_class(f"Mhc{b.prefix}Config", b.mhc_model_type, b, MhcConfig) for b in BACKBONES.values()
} | {XING_MODEL_TYPE: _config_class("Xing4_0Config", XING_MODEL_TYPE, BACKBONES["deepseek_v3"], _XingKeys)}
