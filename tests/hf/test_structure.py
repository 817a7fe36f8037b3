"""Where the hyper-connections go in a backbone that another package registers, and why some cannot have any."""

import pickle

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import vllm_mhc.hf  # noqa: F401
from tests.support.any_model import load_any_oracle, randomize_mhc, save_plain_model, tiny_config
from tests.support.oracle import logprobs
from vllm_mhc.cli import main
from vllm_mhc.errors import CheckpointError
from vllm_mhc.hf.backbone import Backbone
from vllm_mhc.hf.structure import find_structure

TOKENS = list(range(5, 300, 19))


def in_place(layer, h, attend):
    h += attend(layer.input_layernorm(h))
    out = layer.mlp(layer.post_attention_layernorm(h))
    out += h
    return out


def parallel_one_by_one(layer, h, attend):
    after = h + attend(layer.input_layernorm(h))
    return torch.add(layer.mlp(layer.post_attention_layernorm(h)), after)


def skips_its_attention(layer, h, attend):
    return h + layer.mlp(layer.post_attention_layernorm(h + attend(layer.input_layernorm(h))))


def three_blocks(layer, h, attend):
    for _ in range(3):
        h = h + layer.mlp(h)
    return h


FORWARDS = {
    "in place": in_place,
    "parallel": parallel_one_by_one,
    "skips": skips_its_attention,
    "three blocks": three_blocks,
    "scales": lambda layer, h, attend: 0.5 * h + layer.mlp(h),
    "norms the sum": lambda layer, h, attend: layer.input_layernorm(h + layer.mlp(h)),
    "clamps": lambda layer, h, attend: torch.clamp(h + layer.mlp(h), -1, 1),
    "adds a constant": lambda layer, h, attend: h + layer.input_layernorm.weight,
    "adds twice as much": lambda layer, h, attend: torch.add(h, layer.mlp(h), alpha=2),
    "widens": lambda layer, h, attend: h.to(torch.float32) + layer.mlp(h),
    "does nothing": lambda layer, h, attend: h,
}


class OutsideConfig(LlamaConfig):
    model_type = "outside"
    style: str = "in place"


class OutsideLayer(LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        hidden_states = hidden_states.clone() if isinstance(hidden_states, torch.Tensor) else hidden_states
        forward = FORWARDS[self.self_attn.config.style]
        return forward(self, hidden_states, lambda h: self.self_attn(h, **kwargs)[0])


class OutsideForCausalLM(LlamaForCausalLM):
    config_class = OutsideConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers = nn.ModuleList(OutsideLayer(config, index) for index in range(config.num_hidden_layers))


AutoConfig.register("outside", OutsideConfig, exist_ok=True)
AutoModelForCausalLM.register(OutsideConfig, OutsideForCausalLM, exist_ok=True)


def structure_of(model_type, **keys):
    return find_structure(Backbone.named(model_type), tiny_config(model_type, **keys))


@pytest.mark.parametrize(
    ("model_type", "layers", "sites"),
    [
        ("gemma3_text", "model.layers", {"attn_hc": ["input_layernorm"], "ffn_hc": ["pre_feedforward_layernorm"]}),
        ("olmo2", "model.layers", {"attn_hc": ["self_attn"], "ffn_hc": ["mlp"]}),
        ("cohere", "model.layers", {"attn_hc": ["input_layernorm"]}),
        ("gpt_neox", "gpt_neox.layers", {"attn_hc": ["input_layernorm", "post_attention_layernorm"]}),
        ("gpt2", "transformer.h", {"attn_hc": ["ln_1"], "ffn_hc": ["ln_2"]}),
        ("nemotron_h", "model.layers", {"attn_hc": ["norm"]}),
    ],
)
def test_sites_follow_the_additions(model_type, layers, sites):
    structure = structure_of(model_type)
    assert (f"{structure.decoder}.{structure.layers}", structure.sites) == (layers, [sites] * 4)


@pytest.mark.parametrize(("style", "sites"), [("in place", 2), ("parallel", 1)])
def test_a_model_type_of_another_package_converts_loads_and_pickles(tmp_path, style, sites):
    plain, folder = save_plain_model("outside", tmp_path / "plain", style=style), tmp_path / "mhc"
    assert main(["convert", str(plain), str(folder), "--import", "json"]) == 0
    tensors = randomize_mhc(folder)
    assert len(tensors) == 3 * (4 * sites + 1)
    model = pickle.loads(pickle.dumps(AutoModelForCausalLM.from_pretrained(folder)))
    expected = logprobs(load_any_oracle(plain, folder, tensors), TOKENS)
    torch.testing.assert_close(logprobs(model, TOKENS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("style", "reason"),
    [
        ("skips", "not every block that reads the residual is added to it"),
        ("three blocks", "more blocks than there are hyper-connections"),
        ("scales", r"unsupported operand type\(s\) for \*"),
        ("norms the sum", "the residual is replaced"),
        ("clamps", "the residual is passed to clamp"),
        ("adds a constant", "before any block has read it"),
        ("adds twice as much", "the residual is passed to add"),
        ("widens", "the residual is cast"),
        ("does nothing", "not every block"),
    ],
)
def test_a_layer_that_does_more_than_read_and_add_is_refused(style, reason):
    with pytest.raises(CheckpointError, match=rf"outside cannot carry mHC: in layer 0 \(OutsideLayer\), .*{reason}"):
        structure_of("outside", style=style)


def test_a_loop_that_changes_the_residual_between_layers_is_refused(monkeypatch):
    def loop(decoder, input_ids, **_):
        h = decoder.embed_tokens(input_ids)
        for layer in decoder.layers:
            h = layer(h) + decoder.norm.weight

    monkeypatch.setattr("transformers.LlamaModel.forward", loop)
    with pytest.raises(CheckpointError, match="between its layers, the residual is added to"):
        structure_of("outside")
