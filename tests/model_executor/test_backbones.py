import pytest

from tests.model_executor.parity import CHUNKING, TOLERANCE, assert_offline_parity, generate, offline_error
from tests.support.engine import open_llm
from tests.support.mhc_models import MHC_FAMILIES

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("model_impl", ["vllm", "transformers"])
@pytest.mark.parametrize("family", MHC_FAMILIES)
def test_each_family_matches_the_oracle(mhc_model, family, model_impl):
    model = mhc_model(family)
    with open_llm(model.folder, model_impl=model_impl, **CHUNKING) as llm:
        assert_offline_parity(llm, model.oracle())
        if model_impl == "vllm":
            assert llm.llm_engine.model_config.use_mla == (family in ("deepseek_v3", "xing4_0"))


def test_two_streams_a_mean_exit_and_tied_embeddings(mhc_model):
    model = mhc_model("llama", streams=2, exit="mean", tie_word_embeddings=True, initializer_range=0.01)
    with open_llm(model.folder, **CHUNKING) as llm:
        assert_offline_parity(llm, model.oracle())


def test_the_comparison_sees_a_transposed_mix(mhc_model):
    model = mhc_model("llama")
    with open_llm(model.folder, hf_overrides={"hc_transpose_res": False}) as llm:
        assert offline_error(model.oracle(), generate(llm)) > 50 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "model_impl", "backend"),
    [
        ("llama", "vllm", "eager"),
        ("llama", "transformers", "eager"),
        pytest.param("llama", "vllm", "inductor", marks=pytest.mark.slow),
        pytest.param("llama", "transformers", "inductor", marks=pytest.mark.slow),
        *(pytest.param(family, "vllm", "eager", marks=pytest.mark.slow) for family in MHC_FAMILIES[1:]),
    ],
)
def test_one_compiled_graph_serves_every_batch(mhc_model, family, model_impl, backend, monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    model = mhc_model(family)
    counters.clear()
    options = {"model_impl": model_impl, "enforce_eager": False, "compilation_config": {"backend": backend}}
    with open_llm(model.folder, **options, **CHUNKING) as llm:
        assert llm.apply_model(lambda served: served.model.compiled) == [True]
        after_start = {name: dict(counters[name]) for name in ("stats", "frames")}
        assert_offline_parity(llm, model.oracle())
    assert {name: dict(counters[name]) for name in after_start} == after_start
    assert not counters["graph_break"]
