"""The MTP draft beside vllm-ascend, which has a draft class of its own."""

import pytest
import torch

from tests.model_executor.xing.draft_oracle import DraftOracle
from tests.support.mhc_models import edit_tensors, save_mhc_model
from vllm_mhc.errors import CheckpointError


def test_the_draft_is_the_vendors_class_and_loads_strictly(npu_worker, reference_backend, tmp_path):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model
    from vllm_ascend.models.deepseek_mtp import AscendDeepSeekMTP

    def load():
        mtp = {"method": "mtp", "num_speculative_tokens": 1}
        config = npu_worker.configure(tiny.folder, enforce_eager=True, speculative_config=mtp)
        with set_current_vllm_config(config):
            return get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)

    tiny = save_mhc_model("xing4_0", tmp_path)
    oracle = DraftOracle(tiny.oracle().config)
    edit_tensors(tiny.folder, oracle.stored_tensors())
    draft = load()
    assert isinstance(draft, AscendDeepSeekMTP)
    assert torch.equal(draft.model.layers["3"].eh_proj.weight, oracle.eh_proj.weight.bfloat16())
    edit_tensors(tiny.folder, {"model.layers.3.self_attn.o_proj.weight": None})
    with pytest.raises(CheckpointError, match=r"lacks .*o_proj"):
        load()
