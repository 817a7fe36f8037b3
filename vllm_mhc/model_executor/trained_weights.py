"""The loader of our own models, which also holds every tensor against the model in transformers."""

import copy
from typing import Any

from vllm.config import VllmConfig

from vllm_mhc.configs.layout import is_mhc_tensor
from vllm_mhc.configs.rotation import ROTATED_KEY, is_rotated
from vllm_mhc.errors import CheckpointError
from vllm_mhc.hf.audit import TensorAudit, model_without_weights
from vllm_mhc.model_executor.loading import CheckedWeights
from vllm_mhc.model_executor.support import require_supported
from vllm_mhc.model_executor.vendor_modes import refuse_vendor_modes


class TrainedWeights(CheckedWeights):
    def init_mhc(self, vllm_config: VllmConfig) -> None:
        model_config = vllm_config.model_config
        require_supported(model_config)
        refuse_vendor_modes(vllm_config)
        super().init_mhc(vllm_config)
        config = copy.copy(model_config.hf_config)
        # vLLM unties the embeddings if the first checkpoint has both tensors, but the next may have one.
        is_tied = getattr(config, "tie_word_embeddings", False)
        config.tie_word_embeddings = is_tied or self.folder.stored_setting("tie_word_embeddings", False)
        self._trained = (model_without_weights(config),)  # in a tuple, or it would become a part of this model
        self._mhc_names = set(self._mhc_parameters())

    def process_weights_after_loading(self, *args: Any, **kwargs: Any) -> None:
        super().process_weights_after_loading(*args, **kwargs)
        config = self._model_config.hf_config
        description = getattr(getattr(self, "quant_config", None), "quant_description", {})
        if getattr(config, ROTATED_KEY, False) or not is_rotated(
            description, getattr(config, "quantization_config", None)
        ):
            return
        if any(parameter.any() for name, parameter in self._mhc_parameters().items() if name.endswith("fn")):
            raise CheckpointError(
                "a quantiser has rotated this backbone's residual, and its trained mHC tensors may not match. If it "
                f"rotated them too, set {ROTATED_KEY} to true in config.json. If not, `vllm-mhc convert` does, with "
                f"--set model_type={config.model_type} --set {ROTATED_KEY}=false"
            )

    def new_audit(self) -> TensorAudit:
        return TensorAudit(self._trained[0], is_quantised=self._model_config.quantization is not None)

    def own_name(self, place: str) -> str | None:
        if not is_mhc_tensor(place):
            return place
        name = "model." + place.partition(".")[2]  # whatever transformers calls the model inside
        return name if name in self._mhc_names else None
