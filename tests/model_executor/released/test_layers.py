"""vLLM's real decoder layers under the plugin, against the fp64 reference and transformers.

Every vendor's layer runs here on CPU tensors, with stand-ins for attention and MoE.
"""

import inspect
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import linear

from tests.model_executor.released import layers as harness
from tests.model_executor.released.layers import HIDDEN, LAYERS, SPECS, assert_matches, embeddings, expand, make_config
from tests.model_executor.released.stand_ins import randomize
from vllm_mhc.kernels import reference, selection
from vllm_mhc.kernels.reference import Weights
from vllm_mhc.model_executor.released.families import GLM, HY, V4, V41

pytestmark = pytest.mark.usefixtures("vllm_context", "stand_in_rocm")
BLOCKS = 2 * LAYERS
VENDORS = {"cpu": "cpu", "cuda": "nvidia", "rocm": "amd", "xpu": "xpu"}


@pytest.fixture
def build(monkeypatch, take_over):
    def build(family, platform, dtype=torch.float32):
        config = take_over(make_config(family, dtype), platform, backend="cpu")
        hf, vendor = config.model_config.hf_config, VENDORS[platform]
        if family is GLM:
            module = harness.stand_in(monkeypatch, "vllm.models.glm5next.common.model")
            return harness.stack(lambda index, prefix: module.Glm5NextDecoderLayer(config, hf, index, prefix), dtype)
        if family is HY:
            module = harness.stand_in(monkeypatch, f"vllm.models.hy_v4.{vendor}.model")
            return harness.stack(lambda _, prefix: module.HYV4DecoderLayer(hf, config, prefix=prefix), dtype)
        package = "deepseek_v4" if family is V4 else "deepseek_v41"
        module = harness.stand_in(monkeypatch, f"vllm.models.{package}.{vendor}.model")
        return harness.stack(lambda _, prefix: module.DeepseekV4DecoderLayer(config, prefix), dtype)

    return build


def run_v4(layers, x, **options):
    positions, residual, post_mix, res_mix = torch.arange(len(x)), None, None, None
    for layer in layers:
        x, residual, post_mix, res_mix = layer(x, positions, None, post_mix, res_mix, residual, **options)
    return harness.finish(x, residual, post_mix, res_mix, V4)


def run_v41(layers, x, engram_hashes=None):
    positions, residual, post_mix, res_mix, pre_mix = torch.arange(len(x)), None, None, None, None
    for layer in layers:
        results = layer(x, positions, None, pre_mix, post_mix, res_mix, residual, engram_hashes)
        x, residual, post_mix, res_mix, pre_mix = results[:5]
    return harness.finish(x, residual, post_mix, res_mix, V41)


@pytest.mark.parametrize("platform", VENDORS)
def test_v4(build, platform, op_calls):
    layers = build(V4, platform)
    assert_matches(run_v4(layers, expand(embeddings())), layers, V4)
    fused = 0 if platform == "rocm" else BLOCKS - 1  # that layer fuses only where it finds AITER or TileLang
    assert (op_calls["mhc_post_pre"], op_calls["mhc_pre_sinkhorn"]) == (fused, BLOCKS - fused)


def test_v4_on_nvidia_from_the_embedding(build):
    layers = build(V4, "cuda")
    assert_matches(run_v4(layers, embeddings(), reuse_residual=True), layers, V4)


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
@pytest.mark.parametrize("start", [lambda x: x, expand], ids=["embedding", "streams"])
def test_v41(build, platform, start, op_calls):
    layers = build(V41, platform)
    assert_matches(run_v41(layers, start(embeddings())), layers, V41)
    assert op_calls["mhc_post_pre"] == BLOCKS - 1


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_v41_splits_the_seam_round_an_engram(build, platform, op_calls):
    layers, seen = build(V41, platform), []

    def engram(streams, *_):
        seen.append(streams)
        return streams

    engram.layer_hash_index = 0
    layers[1].engram = engram
    assert_matches(run_v41(layers, embeddings(), torch.zeros(1, 1, dtype=torch.long)), layers, V41)
    assert_matches(seen[0], layers[:1], V41)
    assert op_calls["mhc_post_pre"] == BLOCKS - 2


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_glm_gets_its_norm(build, platform, op_calls):
    layers = build(GLM, platform)
    assert_matches(harness.run_glm(layers, embeddings()), layers, GLM)
    assert op_calls == {"mhc_pre_sinkhorn": 1, "mhc_post_pre": BLOCKS - 1, "mhc_post": 1}


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_hy(build, platform, op_calls):
    layers, x = build(HY, platform), embeddings()
    for layer in layers:
        x, _ = layer(torch.arange(len(x)), x, None)
    assert_matches(x, layers, HY)

    module = inspect.getmodule(layers[0])
    config = SimpleNamespace(rms_norm_eps=harness.RMS_EPS)
    head = randomize(module.HYV4HCHeadLayer(config, HIDDEN, hc_eps=harness.HC_EPS))
    weights = Weights(*(t.double() for t in (head.hc_head_fn.weight, head.hc_head_scale, head.hc_head_base)))
    torch.testing.assert_close(head(x), reference.head(x.double(), weights, SPECS[HY]).float())
    assert op_calls == {"mhc_pre_sinkhorn": BLOCKS, "mhc_post": BLOCKS, "mhc_head": 1}


def test_hy_reference_is_vllms_own_maths(monkeypatch, op_calls):
    config, x = make_config(HY), embeddings()
    # vLLM would bind this as it finishes loading the weights.
    monkeypatch.setattr(
        "vllm.model_executor.layers.linear.ReplicatedLinear.cpu_linear", staticmethod(linear), raising=False
    )
    module = harness.stand_in(monkeypatch, "vllm.models.hy_v4.amd.model")
    layers = harness.stack(
        lambda _, prefix: module.HYV4DecoderLayer(config.model_config.hf_config, config, prefix=prefix)
    )
    for layer in layers:
        x, _ = layer(torch.arange(len(x)), x, None)
    assert_matches(x, layers, HY)
    assert not op_calls


RUNS = {
    "v4": (V4, "cpu", lambda layers, x: run_v4(layers, expand(x))),
    "v41": (V41, "cuda", run_v41),
    "glm": (GLM, "cuda", harness.run_glm),
}


@pytest.mark.parametrize(("family", "platform", "run"), RUNS.values(), ids=RUNS)
def test_bf16_is_batch_invariant_and_needs_no_second_warm_up(build, family, platform, run, monkeypatch):
    layers, x = build(family, platform, torch.bfloat16), embeddings(torch.bfloat16)
    monkeypatch.setattr(selection, "checked_backend", lambda *_: pytest.fail("a backend was built in service"))
    whole = run(layers, x)
    assert_matches(whole, layers, family, torch.bfloat16)
    assert torch.equal(run(layers, x[2:3]), whole[2:3])


@pytest.mark.parametrize(("family", "platform", "run"), RUNS.values(), ids=RUNS)
def test_one_graph_serves_every_batch_size(build, family, platform, run):
    layers, graphs = build(family, platform), []
    torch.compiler.reset()
    compiled = torch.compile(run, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=False)
    for tokens in (5, 3):
        x = embeddings()[:tokens].clone()
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(compiled(layers[:2], x), run(layers[:2], x))
    assert len(graphs) == 1
