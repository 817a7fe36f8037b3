"""vLLM's own executors, through `vllm serve --plugin mhc`."""

import re

import pytest

from tests.model_executor.parity import SERVER_FLAGS, assert_http_parity
from tests.support.engine import serve

pytestmark = [pytest.mark.engine, pytest.mark.slow]

LAYOUTS = {
    "tensor": ("qwen2", 2, ["--tensor-parallel-size=2"]),
    "pipeline, 1 + 2 layers": ("xing4_0", 2, ["--pipeline-parallel-size=2"]),
    "tensor, Transformers backend": ("qwen3_moe", 2, ["--tensor-parallel-size=2", "--model-impl=transformers"]),
    "pipeline, Transformers backend": ("qwen3", 2, ["--pipeline-parallel-size=2", "--model-impl=transformers"]),
    "data, two API servers": ("llama", 2, ["--data-parallel-size=2", "--api-server-count=2"]),
    "expert": ("qwen3_moe", 2, ["--tensor-parallel-size=2", "--enable-expert-parallel"]),
    "sequence-parallel experts": (
        "deepseek_v3",
        4,
        ["-tp=2", "-dp=2", "--api-server-count=1", "--enable-expert-parallel"],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_parallel_layouts_match_the_oracle(mhc_model, layout):
    family, workers, flags = LAYOUTS[layout]
    model = mhc_model(family)
    split = {"VLLM_PP_LAYER_PARTITION": "1,2"} if "pipeline" in layout else {}
    mode = '--compilation-config={"backend": "eager"}' if "Transformers" in layout else "--enforce-eager"
    with serve(model.folder, *SERVER_FLAGS, mode, *flags, env=split) as server:
        assert_http_parity(server, model.oracle())
        assert len(set(re.findall(r"pid=(\d+).*Using mHC backend", server.log))) == workers
