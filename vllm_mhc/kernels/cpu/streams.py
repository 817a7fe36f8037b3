"""The two passes that read or write whole streams: the post-mix, and the collapse with its RMSNorm."""

from typing import Any

import numpy as np

from vllm_mhc.configs.spec import MAX_STREAMS
from vllm_mhc.kernels.cpu.memory import (
    PAIR,
    advance,
    load_pair,
    plain_nan,
    pointer_like,
    pointer_to,
    prefetch,
    store_pair,
)
from vllm_mhc.kernels.cpu.simd import fma, inline, jit, local_vectors, splat, total

_MAX_MIXES = MAX_STREAMS * (MAX_STREAMS + 1)


@inline
def _post_columns(n: Any, x: Any, h_out: Any, x_next: Any, hidden: int, mixes: Any, column: int, count: Any) -> None:
    first, second = local_vectors(MAX_STREAMS), local_vectors(MAX_STREAMS)
    a, b = load_pair(h_out, column, count, x)
    for i in range(n.value):
        first[i], second[i] = mixes[i] * a, mixes[i] * b
    for j in range(n.value):
        a, b = load_pair(x, j * hidden + column, count, x)
        for i in range(n.value):
            mix = mixes[(j + 1) * n.value + i]
            first[i], second[i] = fma(mix, a, first[i]), fma(mix, b, second[i])
    for i in range(n.value):
        store_pair(x_next, i * hidden + column, count, first[i], second[i])


@jit
def post(job: Any, n: Any, x: Any, token: int, start: int, stop: int, next_token: int, next_start: int) -> None:
    """Columns start:stop of one token's new streams, while fetching those that the next call will want."""
    hidden = job.hidden
    h_post, h_res = pointer_to("float32", job.h_post), pointer_to("float32", job.h_res)
    mixes = local_vectors(_MAX_MIXES)
    for i in range(n.value):
        mixes[i] = plain_nan(splat(h_post[token * n.value + i]))
    for i in range(n.value * n.value):
        mixes[n.value + i] = plain_nan(splat(h_res[token * n.value * n.value + i]))
    h_out = advance(pointer_like(x, job.h_out), token * hidden)
    x_next = advance(pointer_like(x, job.x_next), token * n.value * hidden)
    x = advance(x, token * n.value * hidden)
    column = start
    while column + PAIR <= stop:
        prefetch(h_out, (next_token - token) * hidden + next_start - start + column)
        for j in range(n.value):
            prefetch(x, ((next_token - token) * n.value + j) * hidden + next_start - start + column)
        _post_columns(n, x, h_out, x_next, hidden, mixes, column, None)
        column += PAIR
    if column < stop:
        _post_columns(n, x, h_out, x_next, hidden, mixes, column, stop - column)


@inline
def _weighted_sum(n: Any, x: Any, hidden: int, h_pre: Any, column: int, count: Any) -> Any:
    a, b = load_pair(x, column, count, x)
    first, second = h_pre[0] * a, h_pre[0] * b
    for j in range(1, n.value):
        a, b = load_pair(x, j * hidden + column, count, x)
        first, second = fma(h_pre[j], a, first), fma(h_pre[j], b, second)
    return first, second


@inline
def _scale_columns(row: Any, scale: Any, gain: Any, h_in: Any, column: int, count: Any) -> None:
    a, b = load_pair(row, column, None, row)
    gain_a, gain_b = load_pair(gain, column, count, h_in)
    store_pair(h_in, column, count, a * scale * gain_a, b * scale * gain_b)


@jit
def _scale(row: Any, scale: Any, gain: Any, h_in: Any, hidden: int) -> None:
    whole = hidden - hidden % PAIR
    for column in range(0, whole, PAIR):
        _scale_columns(row, scale, gain, h_in, column, None)
    if whole < hidden:
        _scale_columns(row, scale, gain, h_in, whole, hidden - whole)


@jit
def collapse(job: Any, n: Any, x: Any, token: int, gates: Any, gate_stride: int, row: Any) -> None:
    """One token's h_in. With a gain it waits in `row` as fp32 for its norm, so that it is rounded once."""
    hidden = job.hidden
    h_pre = local_vectors(MAX_STREAMS)
    for j in range(n.value):
        h_pre[j] = plain_nan(splat(gates[j * gate_stride]))
    x = advance(x, token * n.value * hidden)
    h_in = advance(pointer_like(x, job.h_in), token * hidden)
    whole = hidden - hidden % PAIR
    if job.gain == 0:
        for column in range(0, whole, PAIR):
            a, b = _weighted_sum(n, x, hidden, h_pre, column, None)
            store_pair(h_in, column, None, a, b)
        if whole < hidden:
            a, b = _weighted_sum(n, x, hidden, h_pre, whole, hidden - whole)
            store_pair(h_in, whole, hidden - whole, a, b)
        return

    squares_a = squares_b = splat(0.0)
    for column in range(0, hidden, PAIR):
        if column < whole:
            a, b = _weighted_sum(n, x, hidden, h_pre, column, None)
        else:
            a, b = _weighted_sum(n, x, hidden, h_pre, column, hidden - whole)
        squares_a, squares_b = fma(a, a, squares_a), fma(b, b, squares_b)
        store_pair(row, column, None, a, b)
    scale = splat(1.0 / np.sqrt(total(squares_a + squares_b) / hidden + job.gain_eps))
    if job.gain_is_fp32:
        _scale(row, scale, pointer_to("float32", job.gain), h_in, hidden)
    else:
        _scale(row, scale, pointer_like(x, job.gain), h_in, hidden)
