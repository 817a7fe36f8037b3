"""One engine on a plain DeepSeek-V3, which has MLA, dense layers and experts, against transformers."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

pytest.importorskip("vllm")

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.support.engine import open_llm
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.engine

MAX_LEN, EOS = 96, 2
PROMPT = list(range(10, 15))
PROMPTS = [[7], PROMPT, list(range(50, 90)), list(range(100, 170))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model("deepseek_v3", tmp_path_factory.mktemp("model"), vocab_size=1100)


@pytest.fixture(scope="module")
def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


@pytest.fixture(scope="module")
def llm(folder):
    with open_llm(folder, max_model_len=MAX_LEN, max_num_batched_tokens=32, enable_prompt_embeds=True) as llm:
        yield llm


@pytest.fixture(autouse=True)
def no_request_compiles_anything(llm):
    with torch.compiler.set_stance("fail_on_recompile"):
        yield


def generate(llm, prompts, **params):
    return llm.generate(prompts, SamplingParams(**{"temperature": 0, **params}), use_tqdm=False)


def complete(llm, **params):
    return generate(llm, [PROMPT], **params)[0].outputs[0]


def assert_logprobs_match(reference, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        output = result.outputs[0]
        expected = reference(torch.tensor([[*prompt, *output.token_ids]])).logits[0].log_softmax(-1)
        prompt_rows = enumerate((result.prompt_logprobs or [])[1:])
        for position, row in [*prompt_rows, *enumerate(output.logprobs, len(prompt) - 1)]:
            for token, entry in row.items():
                assert entry.logprob == pytest.approx(expected[position, token].item(), abs=1e-3)


def test_chunked_prefill_then_cached_prefixes(llm, reference):
    results = generate(llm, PROMPTS, logprobs=3, prompt_logprobs=0)
    assert_logprobs_match(reference, PROMPTS, results)
    assert [next(iter(row)) for row in results[-1].prompt_logprobs[1:]] == PROMPTS[-1][1:]

    results = generate(llm, PROMPTS, logprobs=3)
    assert_logprobs_match(reference, PROMPTS, results)
    assert [result.num_cached_tokens for result in results] == [0, 0, 32, 64]


def test_a_request_may_fill_the_context(llm, reference):
    prompts = [[9] * (MAX_LEN - 1), [8] * (MAX_LEN - 3)]
    results = generate(llm, prompts, logprobs=0, prompt_logprobs=0, ignore_eos=True)
    assert_logprobs_match(reference, prompts, results)
    assert [len(result.outputs[0].token_ids) for result in results] == [1, 3]


def test_prompt_embeddings_share_a_batch_with_tokens(llm, reference):
    embedded = [{"prompt_embeds": reference.model.embed_tokens.weight[prompt]} for prompt in PROMPTS[2:]]
    for cached in (0, 64):
        results = generate(llm, PROMPTS[:2] + embedded, logprobs=3)
        assert_logprobs_match(reference, PROMPTS, results)
        assert results[-1].num_cached_tokens == cached


def test_a_seed_gives_the_same_draws_in_any_batch(llm):
    alone = complete(llm, temperature=1, seed=3).token_ids
    assert generate(llm, PROMPTS, temperature=1, seed=3)[1].outputs[0].token_ids == alone
    assert complete(llm, temperature=1, seed=4).token_ids != alone


@pytest.mark.parametrize("params", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"top_k": 5, "top_p": 0.01}])
def test_narrow_filters_leave_the_greedy_token(llm, params):
    assert complete(llm, temperature=1, **params).token_ids == complete(llm).token_ids


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties_break_up_repeats(llm, penalty):
    params = {"logit_bias": {40: 10, 41: 10, 42: 10, 43: 10}, "max_tokens": 6}
    assert complete(llm, **params, **{penalty: 2}).token_ids != complete(llm, **params).token_ids


def test_token_constraints(llm):
    assert set(complete(llm, temperature=1, seed=0, allowed_token_ids=[5, 6]).token_ids) == {5, 6}
    stopped = complete(llm, logit_bias={EOS: 100}, min_tokens=4)
    assert stopped.token_ids.index(EOS) == 4
    eager = dict(zip(llm.get_tokenizer().encode("xq"), (100, 50), strict=True))
    assert complete(llm, logit_bias=eager, max_tokens=3).text == "xxx"
    assert complete(llm, logit_bias=eager, max_tokens=3, bad_words=["xx"]).text == "xqx"


def test_structured_output(llm):
    grammar = StructuredOutputsParams(regex="[0-9]{3}-[ab]")
    output = complete(llm, temperature=1, structured_outputs=grammar, min_tokens=8)
    assert re.fullmatch(grammar.regex, output.text)


@pytest.mark.parametrize("name", ["logit_bias", "allowed_token_ids"])
def test_an_oversized_request_is_refused_and_the_engine_lives(llm, name):
    tokens = dict.fromkeys(range(1025), 1.0)
    with pytest.raises(VLLMValidationError, match=f"{name} has 1025 tokens; the limit is 1024"):
        complete(llm, **{name: tokens if name == "logit_bias" else list(tokens)})
    assert len(complete(llm, ignore_eos=True).token_ids) == 16
