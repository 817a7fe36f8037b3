"""Checks each request before the engine gets it. An error here is a 400; inside a step, it stops the engine."""

from array import array
from functools import cache, wraps
from math import isnan
from typing import Any

import msgspec
import numpy as np
from vllm import SamplingParams
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

MAX_LISTED_TOKENS = 1024  # the width of the sampler's tables
# A larger bias or penalty picks the same tokens. Such a bias times such a penalty, at any temperature, fits fp32.
HUGE = 1e15


@cache
def install() -> None:
    """Not `Platform.validate_request`, which sees neither the model, the priority nor the tokens that vLLM adds."""
    process_inputs = InputProcessor.process_inputs

    @wraps(process_inputs)
    def process_and_check(processor: InputProcessor, *args: Any, **kwargs: Any) -> EngineCoreRequest:
        try:
            request = process_inputs(processor, *args, **kwargs)
            _rehearse_sending(request)
        except (TypeError, AttributeError, OverflowError, UnicodeError, msgspec.MsgspecError) as error:
            raise VLLMValidationError(f"A value in the request has the wrong type or is too large: {error}") from error
        _admit(request, processor.model_config)
        return request

    InputProcessor.process_inputs = process_and_check


def _rehearse_sending(request: EngineCoreRequest) -> None:
    """The engine's process stops listening for good when it cannot decode a request."""
    ids = None if request.prompt_token_ids is None else np.array(array("i", request.prompt_token_ids))
    message = MsgpackEncoder().encode(msgspec.structs.replace(request, prompt_token_ids=ids))
    MsgpackDecoder(EngineCoreRequest).decode(message)


def _admit(request: EngineCoreRequest, model: ModelConfig) -> None:
    if request.prompt_embeds is not None:
        _check_embeddings(request, model)
    if params := request.sampling_params:
        _check_sampling(params, model.get_vocab_size())
        _check_a_token_is_left(params, model.get_vocab_size())
        _clamp(params, model.max_model_len)


def _require(holds: bool, parameter: str, complaint: str) -> None:
    if not holds:
        raise VLLMValidationError(f"{parameter} {complaint}.", parameter=parameter)


def _check_embeddings(request: EngineCoreRequest, model: ModelConfig) -> None:
    embeds, hidden = request.prompt_embeds, model.get_inputs_embeds_size()
    _require(embeds.shape[1] == hidden, "prompt_embeds", f"has {embeds.shape[1]} columns; the model takes {hidden}")
    is_finite = embeds.is_floating_point() and embeds.to(model.dtype).isfinite().all()
    _require(bool(is_finite), "prompt_embeds", f"must be floating-point numbers that are finite in {model.dtype}")
    in_vocabulary = all(0 <= token < model.get_vocab_size() for token in request.prompt_token_ids or ())
    _require(in_vocabulary, "prompt_token_ids", "has a token that is out of vocabulary")
    scores_prompt = getattr(request.sampling_params, "prompt_logprobs", None) is not None
    _require(not scores_prompt, "prompt_logprobs", "needs a prompt of tokens, not prompt_embeds")


def _check_sampling(params: SamplingParams, vocab_size: int) -> None:
    if params.seed is not None:
        highest = 2**63 - params.n  # each of the n samples takes the next seed
        _require(params.seed <= highest, "seed", f"must be at most {highest}")
    for name in ("logprobs", "prompt_logprobs"):
        _require((getattr(params, name) or 0) <= vocab_size, name, f"must be at most the vocabulary's {vocab_size}")
    for name, tokens in (
        ("logit_bias", params.logit_bias or ()),
        ("allowed_token_ids", params.allowed_token_ids or ()),
        ("stop_token_ids", _held_back(params)),
    ):
        _require(len(tokens) <= MAX_LISTED_TOKENS, name, f"has {len(tokens)} tokens; the limit is {MAX_LISTED_TOKENS}")
    # These two come from the tokenizer, which may have more tokens than the model.
    for name, tokens in (("min_tokens", _held_back(params)), ("bad_words", _bad_endings(params))):
        unknown = sorted(token for token in tokens if not 0 <= token < vocab_size)
        _require(not unknown, name, f"would ban the tokens {unknown}, which are out of the model's vocabulary")
    _require(not any(map(isnan, (params.logit_bias or {}).values())), "logit_bias", "holds a NaN")
    transfers = (params.extra_args or {}).get("kv_transfer_params")
    _require(not transfers, "kv_transfer_params", "needs KV cache transfer, which the CPU host does not support")


def _check_a_token_is_left(params: SamplingParams, vocab_size: int) -> None:
    banned = _held_back(params) | _bad_endings(params)
    if all(token in banned for token in params.allowed_token_ids or range(vocab_size)):
        raise VLLMValidationError("allowed_token_ids, bad_words and min_tokens together can leave no token to choose.")


def _held_back(params: SamplingParams) -> set[int]:
    return params.all_stop_token_ids if params.min_tokens else set()


def _bad_endings(params: SamplingParams) -> set[int]:
    return {word[-1] for word in params.bad_words_token_ids or ()}


def _clamp(params: SamplingParams, max_model_len: int) -> None:
    """Replace what overflows the runner's 32-bit tables by values that mean the same. `params` is vLLM's own copy."""
    params.max_tokens = min(params.max_tokens or max_model_len, max_model_len)
    params.min_tokens = min(params.min_tokens, max_model_len)
    params.repetition_penalty = min(max(params.repetition_penalty, 1 / HUGE), HUGE)
    if params.logit_bias:
        params.logit_bias = {token: min(max(bias, -HUGE), HUGE) for token, bias in params.logit_bias.items()}
