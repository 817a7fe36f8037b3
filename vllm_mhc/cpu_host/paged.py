"""Causal attention over a paged KV cache, as a few calls of torch's fused attention."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

# A tile's mask and its copy of the cache are temporary; these keep both small.
TILE_QUERIES = 256
TILE_KEYS = 8192  # over all its requests, unless one alone has more


@dataclass
class Tile:
    """R runs of Q consecutive tokens, each from one request, and the K cached tokens that each run may see."""

    tokens: Tensor  # (R, Q) indices into the batch
    cache_rows: Tensor  # (R, K)
    first_key: Tensor  # (R, 1, Q, 1) the range of K that each query sees
    last_key: Tensor


@dataclass
class PagedBatch:
    """One step's requests. The layers share it, so the indexing is worked out once."""

    starts: list[int]  # request i owns the batch's tokens from starts[i] up to starts[i + 1]
    seq_lens: list[int]  # including those tokens
    block_table: Tensor
    block_size: int
    _tiles: dict[int | None, list[Tile]] = field(default_factory=dict)

    def tiles(self, window: int | None) -> list[Tile]:
        if window not in self._tiles:
            self._tiles[window] = self._split(window or max(self.seq_lens))
        return self._tiles[window]

    def _split(self, window: int) -> list[Tile]:
        # Runs share a tile if they have as many queries and, within a factor of two, as many keys.
        alike = defaultdict(list)
        for request, seq_len in enumerate(self.seq_lens):
            end = self.starts[request + 1]
            for token in range(self.starts[request], end, TILE_QUERIES):
                queries, position = min(TILE_QUERIES, end - token), seq_len - (end - token)
                keys = min(position, window - 1) + queries
                alike[queries, 1 << keys.bit_length()].append((request, token, position))
        return [
            self._tile(runs, queries, window)
            for (queries, most_keys), group in alike.items()
            for runs in torch.tensor(group).split(max(1, TILE_KEYS // most_keys))
        ]

    def _tile(self, runs: Tensor, queries: int, window: int) -> Tile:
        request, token, position = runs.split(1, dim=1)
        last_seen = position + torch.arange(queries)
        first_seen = (last_seen - window + 1).clamp_(min=0)
        first, last = first_seen[:, :1], last_seen[:, -1:]
        # Shorter runs repeat their last key: another request's row might hold a NaN, which no mask removes.
        keys = torch.minimum(first + torch.arange(int((last - first).max()) + 1), last)
        blocks = self.block_table[request, keys // self.block_size].long()
        return Tile(
            tokens=token + torch.arange(queries),
            cache_rows=blocks * self.block_size + keys % self.block_size,
            first_key=(first_seen - first)[:, None, :, None],
            last_key=(last_seen - first)[:, None, :, None],
        )


def write_cache(cache: Tensor, cache_rows: Tensor, entries: Tensor) -> None:
    """Store each token's entry. Padding has row -1 and lands in block 0, which vLLM gives to no request."""
    cache.index_copy_(0, cache_rows.clamp(min=0), entries[: len(cache_rows)])


def attend(
    query: Tensor, cache: Tensor, tiles: list[Tile], scale: float, out: Tensor, softcap: float | None = None
) -> None:
    """Fill `out` (tokens, heads, D) from `query` of the same shape, computing in fp32.

    `cache` is (rows, KV heads, width). An entry's first D values are the key and its last D the value.
    """
    size = query.shape[-1]
    for tile in tiles:
        entries = cache.index_select(0, tile.cache_rows.flatten()).float()
        entries = entries.unflatten(0, tile.cache_rows.shape).transpose(1, 2)
        key_index = torch.arange(entries.shape[2])
        queries, keys, values = query[tile.tokens].float().transpose(1, 2), entries[..., :size], entries[..., -size:]
        seen = (tile.first_key <= key_index) & (key_index <= tile.last_key)
        if softcap:
            result = _capped_attention(queries, keys, values, seen, scale, softcap)
        else:
            result = F.scaled_dot_product_attention(queries, keys, values, seen, scale=scale, enable_gqa=True)
        out[tile.tokens] = result.transpose(1, 2).to(out.dtype)


def _capped_attention(queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor, scale: float, cap: float) -> Tensor:
    """Gemma 2's attention, whose scores go through a tanh. torch's fused attention has no place for one."""
    grouped = queries.unflatten(1, (keys.shape[1], -1))  # by the KV head that they share
    scores = cap * torch.tanh(grouped @ keys[:, :, None].mT * (scale / cap))
    weights = scores.masked_fill_(~seen[:, None], -torch.inf).softmax(-1)
    return (weights @ values[:, :, None]).flatten(1, 2)
