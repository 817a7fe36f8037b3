"""One engine on a plain DeepSeek-V3, which has MLA, dense layers and experts, against transformers."""

import math
import re
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

pytest.importorskip("vllm")

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.cpu_host.edge_values import OFFLINE_VALUES, VOCAB_SIZE, try_edges
from tests.support.engine import open_llm
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.engine

MAX_LEN, EOS = 96, 2
PROMPT = list(range(10, 15))
PROMPTS = [[7], PROMPT, list(range(50, 90)), list(range(100, 170))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model("deepseek_v3", tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE)


@pytest.fixture(scope="module")
def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


@pytest.fixture(scope="module")
def llm(folder):
    sizes = {"max_model_len": MAX_LEN, "max_num_batched_tokens": 32, "max_logprobs": 2 * VOCAB_SIZE}
    with open_llm(folder, enable_prompt_embeds=True, **sizes) as llm:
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


@pytest.mark.parametrize("params", [{"allowed_token_ids": [5]}, {"bad_words": ["a", "b"]}])
def test_a_grammar_outranks_the_other_constraints(llm, params):
    grammar = StructuredOutputsParams(regex="[ab]{2}")
    assert re.fullmatch(grammar.regex, complete(llm, temperature=1, structured_outputs=grammar, **params).text)


@pytest.mark.parametrize(
    ("extreme", "same_as"),
    [
        ({"max_tokens": sys.maxsize}, {"max_tokens": MAX_LEN}),
        ({"max_tokens": 2**31, "min_tokens": 2**31}, {"max_tokens": MAX_LEN, "min_tokens": MAX_LEN}),
        ({"repetition_penalty": 1e300}, {"repetition_penalty": 1e6}),
        ({"logit_bias": {41: math.inf, 42: math.inf}}, {"logit_bias": {41: 100}}),
        ({"logit_bias": {40: -math.inf}}, {"logit_bias": {40: -100}}),
        ({"logit_bias": {41: 1e300}, "temperature": 1e-9}, {"logit_bias": {41: 100}}),
    ],
    ids=str,
)
def test_an_extreme_value_means_what_a_large_one_does(llm, extreme, same_as):
    prompts, allowed = [[9] * (MAX_LEN - 3)], [40, 41, 43, 44]
    got, expected = (generate(llm, prompts, allowed_token_ids=allowed, **params)[0] for params in (extreme, same_as))
    assert got.outputs[0].token_ids == expected.outputs[0].token_ids


def test_a_vanishing_penalty_does_not_revive_a_banned_token(llm):
    assert complete(llm, allowed_token_ids=[40], repetition_penalty=1e-300, max_tokens=2).token_ids == [40, 40]


def test_min_tokens_holds_back_as_many_stop_tokens_as_vllm_accepts(llm):
    output = complete(llm, min_tokens=2, stop_token_ids=list(range(3, 131)), logit_bias={130: 100})
    assert output.token_ids.index(130) == 2


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"logit_bias": dict.fromkeys(range(1025), 1.0)}, "logit_bias has 1025 tokens; the limit is 1024"),
        ({"allowed_token_ids": list(range(1025))}, "allowed_token_ids has 1025 tokens"),
        ({"seed": 2**63}, "seed must be at most 9223372036854775807"),
        ({"seed": 2**63 - 1, "n": 2, "temperature": 1}, "seed must be at most 9223372036854775806"),
        ({"seed": -(2**63) - 1}, "too large"),
        ({"max_tokens": None, "min_tokens": 2**31}, "min_tokens must be"),
        ({"max_tokens": 3.0}, "wrong type.*max_tokens"),
        ({"logprobs": 1101}, "logprobs must be at most the vocabulary's 1100"),
        ({"prompt_logprobs": 1101}, "prompt_logprobs must be at most"),
        ({"logit_bias": {5: math.nan}}, "logit_bias holds a NaN"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "no token to choose"),
        ({"extra_args": {"kv_transfer_params": "text"}}, "kv_transfer_params needs"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_value_is_refused_and_the_engine_lives(llm, params, message):
    with pytest.raises(VLLMValidationError, match=message):
        complete(llm, **params)
    assert len(complete(llm, max_tokens=1).token_ids) == 1


def test_what_the_models_own_files_add_to_a_request_is_checked(llm, monkeypatch):
    monkeypatch.setitem(llm.llm_engine.input_processor.generation_config_fields, "eos_token_id", [EOS, 1100])
    with pytest.raises(VLLMValidationError, match=r"min_tokens would ban the tokens \[1100\]"):
        complete(llm, min_tokens=1)
    with pytest.raises(VLLMValidationError, match="Too many stop_token_ids: 129"):
        complete(llm, stop_token_ids=list(range(3, 131)))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"prompt_token_ids": [5.0]}, "wrong type"),
        ({"prompt_embeds": torch.ones(2, 127)}, "has 127 columns; the model takes 128"),
        ({"prompt_embeds": torch.full((2, 128), math.nan)}, "finite"),
        ({"prompt_embeds": torch.ones(1, 128), "prompt_token_ids": [1100], "prompt_is_token_ids": [True]}, "vocab"),
        ({"prompt_embeds": torch.ones(2, 128)}, "prompt_logprobs needs a prompt of tokens"),
    ],
)
def test_a_bad_prompt_is_refused(llm, prompt, message):
    with pytest.raises(VLLMValidationError, match=message):
        generate(llm, [prompt], prompt_logprobs=0)


def test_no_request_stops_the_engine(llm):
    def is_answered(options):
        # The default prompt leaves room for three tokens, however many are asked for.
        prompt, priority = options.pop("prompt", [9] * (MAX_LEN - 3)), options.pop("priority", 0)
        try:
            params = SamplingParams(**{"max_tokens": 2, **options})
            llm.enqueue([prompt], params, priority=[priority], use_tqdm=False)
        except (VLLMValidationError, ValueError, TypeError):  # the last two from SamplingParams
            assert not llm.llm_engine.has_unfinished_requests(), options
            return False
        llm.enqueue([PROMPT], SamplingParams(max_tokens=1), use_tqdm=False)  # to share its batch
        edge, plain = llm.wait_for_completion(use_tqdm=False)
        assert len(plain.outputs[0].token_ids) == 1, options
        for output in edge.outputs:
            assert output.finish_reason in ("stop", "length", "repetition"), options
            if params.allowed_token_ids and not params.structured_outputs:
                assert set(output.token_ids) <= set(params.allowed_token_ids), options
        return True

    assert try_edges(OFFLINE_VALUES, is_answered, combinations=60) > 30
