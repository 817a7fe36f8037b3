"""The rules on a model's structure, shown on code that they have never seen: Granite, changed in one place."""

import pytest
import torch
from transformers.models.granite import modeling_granite as granite

from tests.support.any_model import WINDOW, save_plain_model
from tests.support.engine import open_llm
from vllm_mhc.errors import CheckpointError
from vllm_mhc.tools.convert import convert

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("granite")
    convert(save_plain_model("granite", root / "plain"), root / "mhc")
    return root / "mhc"


def assert_refused(folder, cause, **options):
    refusal = pytest.raises(CheckpointError, match=f"granite converts and trains, but .*{cause}")
    with refusal, open_llm(folder, skip_tokenizer_init=True, **options):
        pass


@pytest.mark.parametrize(
    ("mix", "operation"),
    [
        (lambda x: x.roll(1, 1), "roll"),
        (lambda x: x.cumsum(1), "cumsum"),
        (lambda x: torch.conv1d(x.mT, x.new_ones(x.shape[-1], x.shape[-1], 3), padding=1).mT, "conv1d"),
        (lambda x: x @ x.mT @ x, "matmul"),
        (lambda x: x * torch.arange(x.shape[1], device=x.device)[:, None], "arange"),
    ],
)
def test_a_block_that_looks_at_other_tokens(folder, monkeypatch, mix, operation):
    monkeypatch.setattr(granite.GraniteMLP, "forward", lambda self, x: mix(x))
    assert_refused(folder, f"outside transformers' attention interface .*{operation}")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"position_bias": torch.ones(1)}, "drops the argument position_bias"),
        ({"attention_mask": None}, "its own attention mask"),
    ],
)
def test_an_argument_of_attention_that_vllm_drops(folder, monkeypatch, change, cause):
    forward = granite.GraniteAttention.forward
    monkeypatch.setattr(granite.GraniteAttention, "forward", lambda self, **kw: forward(self, **kw | change))
    assert_refused(folder, cause)


def test_a_window_that_only_vllm_would_apply(folder):
    assert_refused(folder, f"window None, and vLLM would give it {WINDOW}", hf_overrides={"sliding_window": WINDOW})


def test_an_output_head_that_vllm_would_guess(folder, monkeypatch):
    def forward(self, input_ids=None, **kwargs):
        return self.lm_head(self.model(input_ids, **kwargs).last_hidden_state) * input_ids[..., None]

    monkeypatch.setattr(granite.GraniteForCausalLM, "forward", forward)
    assert_refused(folder, "output head")
