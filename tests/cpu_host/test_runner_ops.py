"""The cases of the runner's ops that one engine on one pipeline stage does not reach."""

import pytest
import torch
from torch import tensor

from vllm_mhc.cpu_host.batch_ops import post_update_cpu
from vllm_mhc.cpu_host.sampling_ops import gumbel_sample_cpu


def test_late_update_skips_requests_that_are_gone_or_still_prefilling():
    computed, total_len = tensor([1, 1, 1]), tensor([1, 1, 1])
    last, token_ids = torch.zeros(3, 1, dtype=torch.long), torch.zeros(3, 2, dtype=torch.int32)
    slots, sampled, num_sampled = tensor([1, -1, 0]), tensor([[7], [8], [9]]), tensor([1, 1, 0])

    post_update_cpu(slots, computed, last, None, sampled, num_sampled, None, None, token_ids, total_len)

    assert last.tolist() == [[0], [7], [0]]
    assert token_ids.tolist() == [[0, 0], [0, 7], [0, 0]]
    assert (computed.tolist(), total_len.tolist()) == ([1, 1, 1], [1, 2, 1])


def sample(logits, temperature, positions, apply_temperature=True):
    slots = torch.zeros_like(positions)
    rows = logits.expand(len(positions), -1)
    return gumbel_sample_cpu(rows, slots, tensor([temperature]), tensor([-5]), positions, apply_temperature)


@pytest.mark.parametrize(("apply_temperature", "divisor"), [(True, 2), (False, 1)])
def test_draws_follow_the_softmax(apply_temperature, divisor):
    logits = tensor([-torch.inf, 0, 1, -torch.inf, 2, -torch.inf])
    counts = sample(logits, 2.0, torch.arange(3000), apply_temperature).bincount(minlength=6)
    assert counts[logits.isinf()].sum() == 0
    torch.testing.assert_close(counts / 3000, (logits / divisor).softmax(0), atol=0.03, rtol=0)


def test_a_fully_masked_row_still_gives_a_token_of_the_vocabulary():
    assert sample(torch.full((4,), -torch.inf), 1.0, tensor([3])).tolist() == [0]
