"""Importing this registers mHC checkpoints with transformers' Auto classes. It does not need vLLM."""

from transformers import AutoConfig, AutoModelForCausalLM

from vllm_mhc.configs.classes import CONFIG_CLASSES
from vllm_mhc.hf.models import MODEL_CLASSES

for _model_type, _config_class in CONFIG_CLASSES.items():
    AutoConfig.register(_model_type, _config_class, exist_ok=True)
    AutoModelForCausalLM.register(_config_class, MODEL_CLASSES[_model_type], exist_ok=True)
