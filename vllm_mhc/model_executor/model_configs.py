"""Our config classes as vLLM finds them. It imports this module when it first meets one of our checkpoints."""

from typing import TYPE_CHECKING

from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

from vllm_mhc.configs.backbones import ARCHITECTURES
from vllm_mhc.configs.classes import CONFIG_CLASSES
from vllm_mhc.model_executor.support import require_supported

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class _RefuseEarly(VerifyAndUpdateConfig):
    """Runs in the user's own process, before any worker starts."""

    @staticmethod
    def verify_and_update_config(vllm_config: "VllmConfig") -> None:
        require_supported(vllm_config)


MODELS_CONFIG_MAP.update(dict.fromkeys(ARCHITECTURES.values(), _RefuseEarly))
globals().update({config_class.__name__: config_class for config_class in CONFIG_CLASSES.values()})
