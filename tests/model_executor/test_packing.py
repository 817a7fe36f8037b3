"""A 16-bit engine on a CPU serves from packed copies of phi, which follow every kind of reload."""

import pytest
from safetensors.torch import load_file

from tests.model_executor.parity import generate
from tests.support.engine import open_llm
from tests.support.mhc_models import save_mhc_model
from vllm_mhc.kernels.cpu import packs

pytestmark = pytest.mark.engine

OPTIONS = {"dtype": "bfloat16", "enable_prefix_caching": False}


def packed_phis(model):
    return [packs.is_packed(parameter) for name, parameter in model.named_parameters() if name.endswith("fn")]


def logprobs(llm):
    answers = [result.outputs[0].logprobs for result in generate(llm)]
    assert set(*llm.apply_model(packed_phis)) == {True}
    return [{token: entry.logprob for token, entry in step.items()} for answer in answers for step in answer]


@pytest.mark.parametrize(
    ("impl", "mode", "compiled"),
    [
        ("vllm", "layerwise", False),
        ("transformers", "direct", False),
        pytest.param("vllm", "direct", True, marks=pytest.mark.slow),
    ],
)
def test_a_reloaded_engine_gives_the_bits_of_a_new_one(mhc_model, tmp_path, monkeypatch, impl, mode, compiled):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    old, new = mhc_model("llama"), save_mhc_model("llama", tmp_path, seed=1)
    options = OPTIONS | {"model_impl": impl, "enforce_eager": not compiled}
    with open_llm(new.folder, **options) as llm:
        want = logprobs(llm)
    whole, mhc = list(load_file(new.folder / "model.safetensors").items()), list(new.tensors.items())
    with open_llm(old.folder, **options) as llm:
        before = logprobs(llm)
        assert before != want

        def reload(**arguments):
            llm.collective_rpc("reload_weights", kwargs=arguments)

        for update in (
            lambda: reload(weights_path=str(new.folder)),
            lambda: reload(weights_iterator=whole),
            lambda: reload(weights_iterator=mhc, is_checkpoint_format=False),
            lambda: llm.apply_model(lambda model: model.load_weights(mhc)),
        ):
            update()
            assert logprobs(llm) == want
            reload(weights_path=str(old.folder))
            assert logprobs(llm) == before
