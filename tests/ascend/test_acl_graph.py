"""Our decoder, compiled as vllm-ascend compiles it and captured by its real ACLGraphWrapper."""

from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from tests.ascend.vendor_stand_ins import cann_stand_in
from tests.support.mhc_models import random_mhc_tensors, save_mhc_model
from vllm_mhc import envs
from vllm_mhc.kernels import selection
from vllm_mhc.kernels.ascend.vllm_ascend import VllmAscendBackend

BATCH, LAYERS, PAD_TOKEN = 8, 2, 0
VENDOR_POST = {
    "cann": "cann_ops_transformer::mhc_post",
    "vllm-ascend": "_C_ascend::npu_hc_post",
    "torch-npu": "npu::npu_mhc_post",
}
modes = pytest.mark.parametrize("mode", ["PIECEWISE", "FULL"])
one_family = pytest.mark.parametrize("runner", ["qwen3"], indirect=True)


class Runner:
    """What a model runner does around the model: fixed input buffers, a forward context and the FULL wrapper."""

    def __init__(self, config, model, checkpoint):
        from vllm.config import CUDAGraphMode
        from vllm_ascend.compilation.acl_graph import ACLGraphWrapper

        self.config, self.model, self.checkpoint = config, model, checkpoint
        self.wrapped = ACLGraphWrapper(model, config, CUDAGraphMode.FULL)
        self.input_ids, self.positions = torch.ones(BATCH, dtype=torch.int64), torch.arange(BATCH)

    @contextmanager
    def _context(self, mode, **options):
        from vllm.config import CUDAGraphMode, set_current_vllm_config
        from vllm.forward_context import BatchDescriptor, set_forward_context

        options |= {"cudagraph_runtime_mode": CUDAGraphMode[mode], "batch_descriptor": BatchDescriptor(BATCH)}
        with (
            torch.inference_mode(),
            set_current_vllm_config(self.config),
            set_forward_context(None, self.config, BATCH, **options),
        ):
            yield

    def step(self, mode, tokens):
        self.input_ids.fill_(PAD_TOKEN)[: len(tokens)] = tokens
        with self._context(mode):
            return self.wrapped(self.input_ids, self.positions).clone()

    def eager(self, tokens):
        with self._context("NONE", skip_compiled=True):
            return self.model(tokens, torch.arange(len(tokens)))

    def wrappers(self):
        from vllm_ascend.compilation.acl_graph import _acl_graph_wrappers

        return [wrapper for wrapper in _acl_graph_wrappers if wrapper.vllm_config is self.config]

    def warm_up(self):
        for wrapper in self.wrappers():
            wrapper.concrete_aclgraph_entries.clear()
        self.step("NONE", random_tokens(seed=0))

    def capture(self, mode):
        self.step(mode, random_tokens(seed=0))
        return [entry.aclgraph for wrapper in self.wrappers() for entry in wrapper.concrete_aclgraph_entries.values()]


def random_tokens(seed, count=BATCH):
    return torch.randint(3, 300, (count,), generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module", params=["qwen3", "llama", "mistral", "qwen2", "qwen3_moe", "deepseek_v3"])
def runner(request, npu_worker, tmp_path_factory):
    checkpoint = save_mhc_model(request.param, tmp_path_factory.mktemp("model"), num_hidden_layers=LAYERS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(envs.BACKEND, "vllm-ascend")
        config, model = npu_worker.load(checkpoint.folder)
    model.model.embed_tokens.weight.data[PAD_TOKEN] = torch.nan
    return Runner(config, model, checkpoint)


@pytest.fixture(autouse=True)
def backend(request, monkeypatch):
    name = getattr(request, "param", "vllm-ascend")
    monkeypatch.setenv(envs.BACKEND, name)
    with cann_stand_in("older"):
        yield name


@modes
@pytest.mark.parametrize("backend", VENDOR_POST, indirect=True)
def test_replay_equals_eager_on_new_and_padded_batches(runner, backend, mode):
    runner.warm_up()
    graphs = runner.capture(mode)
    assert len(graphs) == (1 if mode == "FULL" else LAYERS + 1)
    assert sum(graph.launches.count(VENDOR_POST[backend]) for graph in graphs) == 2 * LAYERS

    tokens = random_tokens(seed=1)
    whole = runner.step(mode, tokens)
    assert torch.equal(whole, runner.eager(tokens))
    padded = runner.step(mode, tokens[:5])
    assert padded[5:].isnan().all()
    assert torch.equal(padded[:5], whole[:5])


@modes
def test_replay_follows_reloaded_weights(runner, mode):
    runner.warm_up()
    runner.capture(mode)
    tokens = random_tokens(seed=2)
    before = runner.step(mode, tokens)
    norm = "model.layers.1.input_layernorm.weight"
    saved = load_file(runner.checkpoint.folder / "model.safetensors")
    for update in (random_mhc_tensors(LAYERS, 128, 4, head=True, seed=7), {norm: 1.5 * saved[norm]}):
        runner.model.load_weights(update.items())
        after = runner.step(mode, tokens)
        assert torch.equal(after, runner.eager(tokens))
        assert not torch.equal(after, before)
        before = after
    runner.model.load_weights((name, saved[name]) for name in (norm, *runner.checkpoint.tensors))


@modes
@pytest.mark.parametrize("runner", ["qwen3", "llama"], indirect=True)
def test_replay_agrees_with_an_independent_model(runner, mode):
    runner.warm_up()
    runner.capture(mode)
    tokens = random_tokens(seed=3)
    with torch.inference_mode():
        logits = runner.model.compute_logits(runner.step(mode, tokens))
        # The logits have unit variance, and the oracle runs in fp32.
        torch.testing.assert_close(logits.float(), runner.checkpoint.oracle()(tokens[None]).logits[0], atol=0.1, rtol=0)


@modes
@one_family
def test_a_planted_item_fails_the_capture(runner, mode, monkeypatch):
    post = VllmAscendBackend.post
    monkeypatch.setattr(VllmAscendBackend, "post", lambda self, x, *rest: (x.sum().item(), post(self, x, *rest))[1])
    runner.warm_up()
    with pytest.raises(RuntimeError, match="host sync during graph capture"):
        runner.capture(mode)


@modes
@one_family
def test_nothing_is_chosen_or_compiled_after_warm_up(runner, mode, monkeypatch):
    from vllm.compilation.counter import compilation_counter

    runner.warm_up()
    monkeypatch.setattr(selection, "checked_backend", lambda *_: pytest.fail("a backend was built during capture"))
    with compilation_counter.expect(num_graphs_seen=0, num_backend_compilations=0):
        assert runner.capture(mode)
