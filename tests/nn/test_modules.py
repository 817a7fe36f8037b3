import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection, DeepseekV4HyperHead

from vllm_mhc import ops
from vllm_mhc.errors import CheckpointError
from vllm_mhc.nn import HyperConnection, HyperHead, MhcSpec, Streams

HIDDEN = 128
SPEC = MhcSpec(hc_eps=1e-2, norm_eps=1e-5)


class Model(nn.Module):
    def __init__(self, streams=4, spec=SPEC):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(3))
        self.gain = nn.Parameter(1 + 0.3 * torch.randn(HIDDEN))
        self.sites = nn.ModuleList(HyperConnection(HIDDEN, streams, spec, index=index) for index in range(3))
        self.head = HyperHead(HIDDEN, streams, spec)

    def forward(self, embeddings):
        x = Streams.expand(embeddings, self.head.streams)
        for site, block in zip(self.sites, self.blocks, strict=True):
            x, h_in = site(x, self.gain)
            x = x.post(block(h_in))
        return self.head(x)

    def norm(self, h):
        return nn.functional.rms_norm(h, (HIDDEN,), self.gain, self.head.spec.h_in_eps)

    def plain(self, h):
        for block in self.blocks:
            h = h + block(self.norm(h))
        return h

    def by_transformers(self, embeddings):
        config = SimpleNamespace(hidden_size=HIDDEN, hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-2, rms_norm_eps=1e-5)
        x = torch.stack([embeddings] * 4, 2)
        for site, block in zip(self.sites, self.blocks, strict=True):
            post, mix, h_in = torch.func.functional_call(
                DeepseekV4HyperConnection(config), dict(site.named_parameters()), x
            )
            x = post[..., None] * block(self.norm(h_in))[:, :, None] + mix.mT @ x
        return torch.func.functional_call(DeepseekV4HyperHead(config), dict(self.head.named_parameters()), x)


@pytest.fixture
def trained():
    torch.manual_seed(0)
    model = Model()
    for name, parameter in [*model.sites.named_parameters(), *model.head.named_parameters()]:
        nn.init.normal_(parameter, std=0.05 if name.endswith("fn") else 0.8)
    return model


@torch.no_grad()
def test_both_layouts_match_transformers_modules(trained):
    embeddings = torch.randn(2, 5, HIDDEN)
    expected = trained.by_transformers(embeddings)
    torch.testing.assert_close(trained(embeddings), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(trained(embeddings.flatten(0, 1)), expected.flatten(0, 1), atol=1e-4, rtol=0)


def test_gradients_match_transformers_modules(trained):
    embeddings, parameters = torch.randn(2, 5, HIDDEN), list(trained.parameters())
    ours, theirs = (
        torch.autograd.grad(run(embeddings).square().mean(), parameters) for run in (trained, trained.by_transformers)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


@pytest.mark.usefixtures("reference_backend")
@pytest.mark.parametrize("streams", range(2, 9))
@pytest.mark.parametrize("options", [{}, {"mix": "identity"}, {"sinkhorn_start": "exp", "post_scale": 3}], ids=str)
def test_a_new_model_is_its_plain_twin(streams, options):
    model, embeddings = Model(streams, MhcSpec(**options)), torch.randn(7, HIDDEN)
    torch.testing.assert_close(model(embeddings), model.plain(embeddings), atol=2e-4, rtol=0)


@pytest.mark.parametrize("lead", [(), (2,)], ids=["TND", "BSND"])
@torch.no_grad()
def test_one_graph_with_one_operator_for_each_block_serves_any_length(trained, lead):
    graphs = []

    def keep(graph, _inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if "vllm_mhc" in str(node.target)])
        return graph

    compiled = torch.compile(trained, fullgraph=True, dynamic=True, backend=keep)
    for tokens in (5, 9):
        embeddings = torch.randn(*lead, tokens, HIDDEN)
        assert torch.equal(compiled(embeddings), trained(embeddings))
    assert [[name.split(".")[1] for name in graph] for graph in graphs] == [["pre", *["post_pre"] * 2, "post", "head"]]


@torch.no_grad()
def test_streams_never_change_and_a_waiting_post_equals_an_applied_one(trained):
    first, second, _ = trained.sites
    opened, h_in = first(start := Streams(torch.randn(5, 4, HIDDEN)))
    waiting = opened.post(h_in)
    assert opened.tensor() is start.tensor() and not torch.equal(opened.post(-h_in).tensor(), waiting.tensor())
    assert torch.equal(second(waiting)[1], second(Streams(waiting.tensor()))[1])
    assert torch.equal(waiting.mean(), waiting.tensor().mean(1))


def test_weights_stay_fp32_and_can_start_on_the_meta_device(trained):
    half = copy.deepcopy(trained).bfloat16()
    torch.testing.assert_close(half.sites.state_dict(), trained.sites.state_dict(), atol=0, rtol=0)
    assert half(torch.randn(3, HIDDEN).bfloat16()).dtype == torch.bfloat16
    with torch.device("meta"):
        late = HyperConnection(HIDDEN)
    late.to_empty(device="cpu").reset_parameters()
    torch.testing.assert_close(late.state_dict(), HyperConnection(HIDDEN).state_dict(), atol=0, rtol=0)


def test_autocast_leaves_the_streams_in_their_dtype(trained):
    with torch.autocast("cpu", torch.bfloat16):
        assert trained(torch.randn(3, HIDDEN)).dtype == torch.float32


@pytest.mark.parametrize(
    ("scale", "message"), [(torch.ones(3, dtype=torch.int8), "quantised"), (torch.full((3,), torch.inf), "NaN or Inf")]
)
def test_load_state_dict_checks_a_tensor_before_it_is_cast(trained, scale, message):
    with pytest.raises(CheckpointError, match=f"sites.1.scale .*{message}"):
        trained.load_state_dict(trained.state_dict() | {"sites.1.scale": scale})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda site, x: site(x.tensor()), "x is Tensor; expected Streams"),
        (lambda site, x: site(site(x)[0]), r"write x = x.post\(h_out\)"),
        (lambda site, x: HyperHead(HIDDEN)(site(x)[0]), r"write x = x.post\(h_out\)"),
        (lambda site, x: x.post(x.mean()), "must be called once"),
        (lambda site, x: site(x)[0].post(x.mean()).post(x.mean()), "must be called once"),
        (lambda site, x: site(Streams.expand(x.mean(), 2)), "has shape"),
        (lambda site, x: Streams.expand(x.tensor()[None], 4), "embeddings have shape"),
        (lambda site, x: HyperConnection(HIDDEN, 9), "streams is 9"),
        (lambda site, x: HyperHead(0), "hidden is 0"),
        (lambda site, x: HyperConnection(HIDDEN, spec=MhcSpec(delayed_pre=True)), "delayed_pre"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(HyperConnection(HIDDEN), Streams.expand(torch.randn(3, HIDDEN), 4))


def test_it_needs_torch_alone():
    code = "import sys, vllm_mhc.nn; sys.exit(any(name in sys.modules for name in ('transformers', 'vllm', 'numba')))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("streams", [3, 4, 8, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 5, 6, 7))])
def test_a_new_connection_is_the_plain_residual_in_bf16_bit_for_bit(backend, streams):
    """Many of these sums are ties, which a mix that is off in its last bit would round the other way."""
    residual, h_out = torch.randn(2, 500, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.no_grad(), ops.use_backend(backend):
        x, h_in = HyperConnection(HIDDEN, streams, MhcSpec(hc_eps=1e-9))(Streams.expand(residual, streams))
        assert torch.equal(h_in, residual)
        assert torch.equal(x.post(h_out).tensor(), Streams.expand(residual + h_out, streams).tensor())
