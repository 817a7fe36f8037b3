"""The backward's two matrix products. Each weighs long rows with a few numbers of each token, and adds them up."""

from typing import Any

from vllm_mhc.kernels.cpu.job import TILE_TOKENS
from vllm_mhc.kernels.cpu.memory import advance, item_size, load, prefetch, store_rounded
from vllm_mhc.kernels.cpu.simd import LANES, fixed, fma, inline, jit, local_vectors, splat

TILE_SUMS = TILE_TOKENS
_VECTORS = 4 if TILE_SUMS > 3 else 3
WIDTH = _VECTORS * LANES
_TILE = TILE_SUMS * _VECTORS


@inline
def _tile(vectors: Any, target: Any, weights: Any, source: Any, column: int, count: Any) -> None:
    results, result_stride, sums, adds = target
    numbers, sum_stride, term_stride = weights
    rows, row_stride, terms = source
    tile, values = local_vectors(_TILE), local_vectors(_VECTORS)
    for i in range(TILE_SUMS):
        for v in range(vectors.value):
            has_start = adds and i < sums
            at = i * result_stride + column + v * LANES
            tile[i * _VECTORS + v] = load(results, at, count) if has_start else splat(0.0)
    for term in range(terms):
        row = advance(rows, term * row_stride + column)
        for ahead in range(0, vectors.value * LANES, 64 // item_size(rows)):
            prefetch(row, 2 * WIDTH + ahead)
        for v in range(vectors.value):
            values[v] = load(row, v * LANES, count)
        for i in range(TILE_SUMS):
            weight = splat(numbers[i * sum_stride + term * term_stride])
            for v in range(vectors.value):
                tile[i * _VECTORS + v] = fma(weight, values[v], tile[i * _VECTORS + v])
    for i in range(TILE_SUMS):
        for v in range(vectors.value):
            if i < sums:
                store_rounded(results, i * result_stride + column + v * LANES, count, tile[i * _VECTORS + v])


@jit
def weighted_sums(target: Any, weights: Any, source: Any, width: int) -> None:
    """results[i, :width] (+)= the sum over k of numbers[i, k] * rows[k, :width], always in the order of k.

    `target` is the results, their stride, their number (up to TILE_SUMS), and whether to add to them. `weights` is the
    numbers and their two strides; TILE_SUMS of them are read for each k. `source` is the rows, their stride and number.
    """
    whole = width - width % WIDTH
    for column in range(0, whole, WIDTH):
        _tile(fixed(_VECTORS), target, weights, source, column, None)
    for column in range(whole, width, LANES):
        _tile(fixed(1), target, weights, source, column, width - column)
