"""The sampling ops that vLLM's CPU runner calls, under vLLM's names and argument order.

Row i of `logits` belongs to the request whose settings are in row `slots[i]` of the other tables.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *_options: bool,
) -> Tensor:
    """Draw a token per row. A draw depends on the request's seed and position, never on its batch."""
    tokens = logits.argmax(-1)
    rows = zip(temperatures[slots].tolist(), seeds[slots].tolist(), positions.tolist(), strict=True)
    for row, (temperature, seed, position) in enumerate(rows):
        if temperature:
            scores = logits[row].double() / (temperature if apply_temperature else 1)
            # One uniform number picks from the same distribution as Gumbel noise on every logit would.
            cumulative = scores.softmax(0).cumsum(0)
            point = np.random.default_rng([seed % 2**64, position]).random() * cumulative[-1]
            if point.isfinite():  # else the logits are not, and argmax's pick stands
                tokens[row] = torch.searchsorted(cumulative, point, right=True)
    return tokens


def apply_logit_bias_cpu(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed_ids: Tensor,
    num_biased: Tensor,
    biased_ids: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    _has_grammar: Tensor,
    stop_ids: Tensor,
    _any_grammar: bool,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens` in place."""
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        if count := int(num_allowed[slot]):
            banned = torch.ones_like(row, dtype=torch.bool)
            banned[allowed_ids[slot, :count]] = False
            row.masked_fill_(banned, -torch.inf)
        if count := int(num_biased[slot]):
            row[biased_ids[slot, :count]] += biases[slot, :count]
        if (count := int(num_stops[slot])) and position + 1 < min_lens[slot]:
            row[stop_ids[slot, :count]] = -torch.inf


def yielding_to_grammar(apply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Undo a logits processor where it bans all that a grammar allows: any other token would fail the request."""

    def apply_or_yield(processor: object, logits: Tensor, context: object) -> Tensor:
        before = logits.clone()
        logits = apply(processor, logits, context)
        stuck = logits.amax(-1) == -torch.inf
        logits[stuck] = before[stuck]
        return logits

    return apply_or_yield


OPS = (gumbel_sample_cpu, apply_logit_bias_cpu)
