"""`--enable-hc-sp` on two ranks. vLLM allows it on CUDA only, so its check is lifted for the CPU host."""

from operator import attrgetter

import pytest

from tests.model_executor.parity import CHUNKING, PROMPTS, assert_offline_parity, generate
from tests.support.engine import open_llm

pytestmark = [pytest.mark.engine, pytest.mark.slow]


def watch(served):
    served.rows = []
    for layer in served.model.layers:
        layer.register_forward_hook(lambda _layer, _inputs, out: served.rows.append(len(out[1].before_post)))


@pytest.mark.parametrize(("family", "is_compiled"), [("llama", True), ("deepseek_v3", False)])
def test_each_rank_runs_the_seams_on_its_share_of_a_ragged_batch(mhc_model, monkeypatch, family, is_compiled):
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    monkeypatch.setattr("vllm.config.ModelConfig.verify_with_parallel_config", lambda *_: None)
    model = mhc_model(family)
    options = {"enforce_eager": False, "compilation_config": {"backend": "eager"}} if is_compiled else {}
    with open_llm(model.folder, tensor_parallel_size=2, enable_hc_sp=True, **options, **CHUNKING) as llm:
        assert llm.apply_model(attrgetter("model.is_sharded")) == [True, True]
        assert_offline_parity(llm, model.oracle())
        if not is_compiled:
            llm.apply_model(watch)
            generate(llm, [PROMPTS[2]])  # nine tokens, and then one at a time
            assert llm.apply_model(attrgetter("rows")) == [[5] * 3 + [1] * 12] * 2
