"""The bookkeeping ops that vLLM's CPU runner calls at each step, under vLLM's names and argument order.

Request state lives in tables with a row per request slot. `slots` gives the row of each request in the
batch, and request i owns the batch's tokens from `starts[i]` up to `starts[i + 1]`.
"""

import torch
from torch import Tensor


def locate_tokens(slots: Tensor, starts: Tensor, num_computed: Tensor) -> tuple[Tensor, Tensor]:
    """The request slot of each token in the batch, and the token's position in that request."""
    starts = starts[: len(slots) + 1]
    request = torch.repeat_interleave(starts.diff())
    first_position = num_computed[slots] - starts[:-1]
    return slots[request], first_position[request] + torch.arange(len(request))


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    _draft_lookahead: Tensor,
    slots: Tensor,
    starts: Tensor,
    token_ids: Tensor,
    _prefill_len: Tensor,
    num_computed: Tensor,
) -> None:
    # Decoding requests get a token too, which combine_sampled_and_draft_tokens_cpu then replaces.
    slot, position = locate_tokens(slots, starts, num_computed)
    input_ids[: len(slot)] = token_ids[slot, position]


def prepare_pos_seq_lens_cpu(
    slots: Tensor, starts: Tensor, num_computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    _, position = locate_tokens(slots, starts, num_computed)
    positions[: len(position)] = position
    seq_lens[: len(slots)] = num_computed[slots] + starts.diff()[: len(slots)]
    seq_lens[len(slots) :] = 0


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    *_drafts: object,
) -> Tensor:
    """Feed each decoding request its last token, and return the index of every request's final token."""
    final = starts[1 : len(slots) + 1].long() - 1
    decoding = seq_lens[: len(slots)] > prefill_len[slots]
    input_ids[final] = torch.where(decoding, last_sampled[slots, 0].to(input_ids.dtype), input_ids[final])
    return final


def get_prompt_logprobs_token_ids_cpu(
    _num_tokens: int, starts: Tensor, slots: Tensor, num_computed: Tensor, token_ids: Tensor
) -> Tensor:
    """The token that follows each token of the batch. vLLM drops what follows the end of a prompt."""
    slot, position = locate_tokens(slots, starts, num_computed)
    return token_ids[slot, (position + 1).clamp_(max=token_ids.shape[1] - 1)].long()


def gather_block_table_cpu(block_table: Tensor, out: Tensor, slots: Tensor, *_sizes: object) -> None:
    # vLLM has zeroed `out`. Stale entries past a request's end come along, but are never read.
    out[: len(slots)] = block_table[slots]


def compute_slot_mapping_cpu(
    block_table: Tensor,
    cache_rows: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    """The row of the KV cache that each token is written to."""
    cache_rows.fill_(padding)
    if enabled:
        slot = slots.repeat_interleave(starts.diff()[: len(slots)])
        position = positions[: len(slot)]
        block = block_table[slot, position // block_size].long()
        cache_rows[: len(slot)] = block * block_size + position % block_size


def post_update_cpu(
    slots: Tensor,
    num_computed: Tensor,
    last_sampled: Tensor,
    _token_counts: None,
    sampled: Tensor,
    num_sampled: Tensor,
    _num_rejected: Tensor,
    starts: Tensor | None,
    token_ids: Tensor,
    total_len: Tensor,
) -> None:
    """Record a step. Earlier pipeline stages hear of it late: no `starts`, and slot -1 if a request is gone."""
    if starts is not None:
        num_computed[slots] += starts.diff()[: len(slots)]
    grew = (slots >= 0) & (num_sampled > 0)
    slot, token = slots[grew], sampled[grew, 0]
    last_sampled[slot, 0] = token
    # The token that ends a request of full length has no place in the table, and needs none.
    fits = total_len[slot] < token_ids.shape[1]
    token_ids[slot[fits], total_len[slot[fits]]] = token[fits].to(token_ids.dtype)
    total_len[slot] += 1


OPS = (
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    combine_sampled_and_draft_tokens_cpu,
    get_prompt_logprobs_token_ids_cpu,
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    post_update_cpu,
)
