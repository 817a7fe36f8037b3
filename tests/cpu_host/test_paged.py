"""Paged attention against the textbook formula."""

from itertools import accumulate

import pytest
import torch

from vllm_mhc.cpu_host import paged

BLOCK, HEADS, SIZE = 4, 4, 8
# (new tokens, all tokens): decodes of unlike lengths, a whole prompt, and a later chunk of one.
REQUESTS = [(1, 1), (1, 9), (1, 14), (1, 11), (1, 40), (13, 13), (12, 30)]


def textbook(query, entries, window, softcap):
    entries = entries.repeat_interleave(HEADS // entries.shape[1], 1)
    age = torch.arange(len(entries))[-len(query) :, None] - torch.arange(len(entries))
    scores = torch.einsum("qhd,khd->hqk", query, entries[..., :SIZE]) * 0.3
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores[:, (age < 0) | (age >= (window or len(entries)))] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), entries[..., -SIZE:])


@pytest.mark.parametrize("window", [None, 1, 6])
@pytest.mark.parametrize("entry_shape", [(2, 2 * SIZE), (1, SIZE)], ids=["grouped", "latent"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("softcap", [None, 0.7])
def test_mixed_batch_reads_only_its_own_tokens(monkeypatch, window, entry_shape, dtype, softcap):
    monkeypatch.setattr(paged, "TILE_QUERIES", 5)
    monkeypatch.setattr(paged, "TILE_KEYS", 32)
    torch.manual_seed(0)
    block_table = (1 + torch.randperm(70)).view(7, 10).int()
    cache = torch.full((71 * BLOCK, *entry_shape), torch.nan, dtype=dtype)
    queries, expected = [], []
    for blocks, (new, total) in zip(block_table, REQUESTS, strict=True):
        entries = torch.randn(total, *entry_shape).to(dtype)
        rows = (blocks[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[:total]
        paged.write_cache(cache, rows, entries)
        queries.append(torch.randn(new, HEADS, SIZE).to(dtype))
        expected.append(textbook(queries[-1].float(), entries.float(), window, softcap))
    new, totals = zip(*REQUESTS, strict=True)
    batch = paged.PagedBatch([0, *accumulate(new)], list(totals), block_table, BLOCK)

    out = torch.empty(sum(new), HEADS, SIZE, dtype=dtype)
    paged.attend(torch.cat(queries), cache, batch.tiles(window), 0.3, out, softcap)

    torch.testing.assert_close(out, torch.cat(expected).to(dtype))


def test_short_requests_are_not_padded_to_a_long_one():
    seq_lens = [5000] + [10] * 63
    batch = paged.PagedBatch(list(range(65)), seq_lens, torch.zeros(64, 1250, dtype=torch.int32), BLOCK)
    assert sorted(tile.cache_rows.shape for tile in batch.tiles(None)) == [(1, 5000), (63, 10)]


def test_padding_is_written_to_the_null_block():
    cache = torch.zeros(2 * BLOCK, 1, 1)
    paged.write_cache(cache, torch.tensor([5, -1]), torch.ones(2, 1, 1))
    assert cache[BLOCK:].flatten().tolist() == [0, 1, 0, 0]
