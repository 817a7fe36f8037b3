"""Request values at and past the edges of their types, for a model of VOCAB_SIZE tokens."""

import math
import random

import numpy as np
import torch
from vllm.sampling_params import RepetitionDetectionParams, StructuredOutputsParams

VOCAB_SIZE = 1100

_INTEGERS = [
    -(2**63) - 1,
    -(2**63),
    -2,
    -1,
    0,
    1,
    VOCAB_SIZE,
    VOCAB_SIZE + 1,
    2**31 - 1,
    2**31,
    2**63 - 1,
    2**63,
    2**64,
]
_INTEGERS += [1.5]
_FLOATS = [-math.inf, -1e300, -2, 0, 5e-324, 1e-40, 1e-6, 1, 2, 3e38, 1e300, math.inf, math.nan]
_TOKENS = [[], [2], [0, VOCAB_SIZE - 1], [VOCAB_SIZE], [-1], [2**32], [5] * 1025, [5.5]]
_TOKENS += [list(range(3, 3 + count)) for count in (128, 129, 1024, 1025)]
_TEXTS = [[""], [" "], ["\0"], ["\ud800"], ["a", "b"], ["ab" * 600], [str(number) for number in range(129)], [5]]
_GRAMMARS = [{"regex": "[ab]{2}"}, {"regex": "("}, {"choice": ["a", ""]}, {"json": {"type": "integer"}}]
_REPEATS = [{"max_pattern_size": size, "min_count": 2} for size in (1, 2**63, 2**64)]
_EXTRAS = [{name: value} for name in ("kv_transfer_params", "ec_transfer_params") for value in ("text", 1, [1])]

_VALUES = {
    **dict.fromkeys(("seed", "max_tokens", "min_tokens", "top_k", "logprobs", "prompt_logprobs"), _INTEGERS),
    **dict.fromkeys(("priority", "stream_interval", "thinking_token_budget"), _INTEGERS),
    **dict.fromkeys(("temperature", "top_p", "min_p"), _FLOATS),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), _FLOATS),
    **dict.fromkeys(("allowed_token_ids", "stop_token_ids", "logprob_token_ids"), _TOKENS),
    **dict.fromkeys(("stop", "bad_words"), _TEXTS),
    "logit_bias": [dict.fromkeys(tokens, 1) for tokens in _TOKENS] + [{2: bias, 3: bias} for bias in _FLOATS],
    "n": [-1, 0, 2, 9, 2**31, 2.0],
    "ignore_eos": [True, 1, "yes"],
}
HTTP_VALUES = {
    **_VALUES,
    "prompt": [*_TOKENS, "", "\ud800"],
    "structured_outputs": _GRAMMARS,
    "repetition_detection": _REPEATS,
    "vllm_xargs": _EXTRAS,
    "kv_transfer_params": [{}, {"do_remote_prefill": True, "remote_prefill_cached_tokens": "text"}],
    "truncate_prompt_tokens": _INTEGERS,
    "cache_salt": ["", "\ud800"],
    "echo": [True],
    "stream": [True],
    "use_beam_search": [True],
}
_EMBEDDINGS = [torch.ones(0, 128), torch.ones(2, 1), torch.ones(2, 128).int(), torch.ones(128, 20).double().T]
_EMBEDDINGS += [torch.full((20, 128), value) for value in (0.0, 3e38, math.inf)]
OFFLINE_VALUES = {
    **_VALUES,
    "prompt": [{"prompt_token_ids": ids} for ids in _TOKENS] + [{"prompt_embeds": embeds} for embeds in _EMBEDDINGS],
    "seed": [*_INTEGERS, np.int64(1), "1"],
    "structured_outputs": [StructuredOutputsParams(**grammar) for grammar in _GRAMMARS],
    "repetition_detection": [RepetitionDetectionParams(**repeats) for repeats in _REPEATS],
    "extra_args": [*_EXTRAS, {"key": object()}],
    "prompt_logprob_start": _INTEGERS,
    "prompt_logprob_token_ids": [[ids] * 92 for ids in _TOKENS[:6]],
}


def try_edges(values, is_answered, combinations):
    """Send each value alone, then seeded combinations of those that got an answer. Returns how many of these did."""
    accepted = [(name, value) for name in values for value in values[name] if is_answered({name: value})]
    rng = random.Random(0)
    return sum(is_answered(dict(rng.sample(accepted, 5))) for _ in range(combinations))
