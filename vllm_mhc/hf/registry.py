"""Makes the classes for one of our model types when it is first met, and tells the Auto classes of them."""

from functools import cache
from typing import Any

from transformers import TOKENIZER_MAPPING, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from vllm_mhc.configs.model_types import PREFIX, XING_MODEL_TYPE
from vllm_mhc.errors import CheckpointError
from vllm_mhc.hf.backbone import Backbone
from vllm_mhc.hf.config import config_class
from vllm_mhc.hf.models import model_class
from vllm_mhc.hf.xing_tokenizer import Xing4_0Tokenizer


def find_config_class(model_type: str) -> type[PreTrainedConfig] | None:
    """None if transformers knows no such backbone: the type may then be another package's, or remote code's."""
    try:
        return require_config_class(model_type)
    except CheckpointError:
        return None


def require_config_class(model_type: str) -> type[PreTrainedConfig]:
    if model_type == XING_MODEL_TYPE:
        return register(Backbone.named("deepseek_v3"), model_type)
    backbone = Backbone.named(model_type.removeprefix(PREFIX))
    return register(backbone, PREFIX + backbone.model_type)


@cache
def register(backbone: Backbone, model_type: str) -> type[PreTrainedConfig]:
    ours: Any = config_class(backbone, model_type)
    AutoModelForCausalLM.register(ours, model_class(ours), exist_ok=True)
    # For checkpoints that do not name their tokenizer's class, transformers looks it up by the config's.
    if model_type == XING_MODEL_TYPE:
        AutoTokenizer.register(ours, Xing4_0Tokenizer, exist_ok=True)
    elif backbone.config_class in TOKENIZER_MAPPING:
        TOKENIZER_MAPPING.register(ours, TOKENIZER_MAPPING[backbone.config_class], exist_ok=True)
    return ours
