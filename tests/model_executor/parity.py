"""Holding an engine's logprobs against the oracle's."""

import random
from concurrent.futures import ThreadPoolExecutor

import openai

from tests.support.oracle import logprobs
from tests.support.tiny_models import VOCAB_SIZE

TOLERANCE = 1e-3
# A budget below the longest prompts, so that they are chunked and share steps with decoding requests.
CHUNKING = {"max_num_batched_tokens": 48, "max_model_len": 256, "enable_prefix_caching": True, "block_size": 32}
CHUNKING_FLAGS = ["--max-num-batched-tokens=48", "--max-model-len=256", "--enable-prefix-caching", "--block-size=32"]
SERVER_FLAGS = ["--plugin", "mhc", "--dtype=float32", "--max-num-seqs=32", "--served-model-name=tiny", *CHUNKING_FLAGS]

_random = random.Random(0)
_SHARED = _random.choices(range(3, VOCAB_SIZE), k=70)
PROMPTS = [
    _SHARED[:length] + _random.choices(range(3, VOCAB_SIZE), k=rest)
    for length, rest in [(0, 1), (70, 33), (0, 9), (70, 2)]
]


def worst_error(oracle, prompt, generated, top_logprobs):
    """`top_logprobs` holds a {token id: logprob} for each generated token."""
    want = logprobs(oracle, [*prompt, *generated])[len(prompt) - 1 : -1]
    return max(
        abs(row[token].item() - got) for row, top in zip(want, top_logprobs, strict=True) for token, got in top.items()
    )


def generate(llm, prompts=PROMPTS, **options):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=5, logprobs=10, ignore_eos=True)
    inputs = [{"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt for prompt in prompts]
    return llm.generate(inputs, sampling, use_tqdm=False, **options)


def offline_error(oracle, results):
    errors = []
    for prompt, result in zip(PROMPTS, results, strict=True):
        output = result.outputs[0]
        tops = [{token: entry.logprob for token, entry in top.items()} for top in output.logprobs]
        errors.append(worst_error(oracle, prompt, output.token_ids, tops))
    return max(errors)


def assert_offline_parity(llm, oracle):
    """Twice, so that the second pass is served from the prefix cache."""
    assert offline_error(oracle, generate(llm)) < TOLERANCE
    again = generate(llm)
    assert any(result.num_cached_tokens for result in again)
    assert offline_error(oracle, again) < TOLERANCE


def assert_http_parity(server, oracle):
    def token_id(text):
        return int(text.removeprefix("token_id:"))

    def complete(prompt):
        # A connection each, so that every API server gets some.
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
            extra = {"return_tokens_as_token_ids": True, "ignore_eos": True}
            answer = client.completions.create(
                model="tiny", prompt=prompt, temperature=0, max_tokens=5, logprobs=10, extra_body=extra
            )
        return answer.choices[0].logprobs

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        for prompt, got in zip(PROMPTS * 3, pool.map(complete, PROMPTS * 3), strict=True):
            tops = [{token_id(token): value for token, value in top.items()} for top in got.top_logprobs]
            assert worst_error(oracle, prompt, map(token_id, got.tokens), tops) < TOLERANCE
