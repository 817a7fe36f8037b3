"""The passes that read or write whole streams: the post-mix, the widening, and the collapse with its RMSNorm."""

from typing import Any

import numpy as np

from vllm_mhc.configs.spec import MAX_STREAMS
from vllm_mhc.kernels.cpu.job import TILE_TOKENS
from vllm_mhc.kernels.cpu.memory import (
    PAIR,
    advance,
    is_packed,
    item_size,
    load,
    load_pair,
    plain_nan,
    pointer_like,
    pointer_to,
    prefetch,
    store,
    store_pair,
)
from vllm_mhc.kernels.cpu.simd import LANES, fma, inline, jit, local_vectors, splat, total

_MAX_MIXES = MAX_STREAMS * (MAX_STREAMS + 1)


@inline
def new_streams(job: Any, x: Any) -> Any:
    return pointer_like(x, job.x_next) if job.x_next else x


@inline
def fetch_stream(job: Any, n: Any, x: Any, token: int, stream: int, start: int, width: int) -> None:
    """Start loading what the post and the widening will touch."""
    first, line = (token * n.value + stream) * job.hidden + start, 64 // item_size(x)
    for column in range(0, width, line):
        prefetch(x, first + column)
    if job.x_next:
        for column in range(0, width, line):
            prefetch(pointer_like(x, job.x_next), first + column)
        for column in range(stream * line, width, n.value * line):
            prefetch(pointer_like(x, job.h_out), token * job.hidden + start + column)


@inline
def _load_mixes(job: Any, n: Any, token: int, mixes: Any) -> None:
    h_post, h_res = pointer_to("float32", job.h_post), pointer_to("float32", job.h_res)
    for i in range(n.value):
        mixes[i] = splat(plain_nan(h_post[token * n.value + i]))
    for i in range(n.value * n.value):
        mixes[n.value + i] = splat(plain_nan(h_res[token * n.value * n.value + i]))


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


@inline
def _token_rows(job: Any, n: Any, x: Any, token: int, start: int) -> Any:
    """One token's x, h_out and new streams, from column `start`."""
    first = token * n.value * job.hidden + start
    h_out = advance(pointer_like(x, job.h_out), token * job.hidden + start)
    return advance(x, first), h_out, advance(new_streams(job, x), first)


@jit
def post(job: Any, n: Any, x: Any, token: int, start: int, stop: int) -> None:
    """Columns start:stop of one token's new streams, while fetching those of the next token."""
    hidden, mixes = job.hidden, local_vectors(_MAX_MIXES)
    width = min(stop, hidden) - start
    whole = width - width % PAIR
    _load_mixes(job, n, token, mixes)
    x, h_out, x_next = _token_rows(job, n, x, token, start)
    for column in range(0, whole, PAIR):
        if token + 1 < job.tokens:
            prefetch(h_out, hidden + column)
            for j in range(n.value):
                prefetch(x, (n.value + j) * hidden + column)
        _post_columns(n, x, h_out, x_next, hidden, mixes, column, None)
    if whole < width:
        _post_columns(n, x, h_out, x_next, hidden, mixes, whole, width - whole)


@inline
def _widen_columns(n: Any, x: Any, hidden: int, phi: Any, target: Any, column: int, left: Any, more: Any) -> None:
    wide, scales, width, squares = target
    for stream in range(n.value):
        a, b = load(x, stream * hidden + column, left), load(x, stream * hidden + column + LANES, more)
        at, index = stream % 2 * 2, stream * width + column
        squares[at], squares[at + 1] = fma(a, a, squares[at]), fma(b, b, squares[at + 1])
        if is_packed(phi):
            a, b = a * load(scales, index, None), b * load(scales, index + LANES, None)
        store(wide, index * TILE_TOKENS, a)
        store(wide, index * TILE_TOKENS + LANES, b)


@jit
def post_and_widen(job: Any, n: Any, x: Any, phi: Any, token: int, start: int, stop: int, wide: Any) -> Any:
    """One token's chunk: post-mix it if there is a post, copy it to `wide`, and return its sum of squares."""
    hidden, mixes, squares = job.hidden, local_vectors(_MAX_MIXES), local_vectors(4)
    for index in range(4):
        squares[index] = splat(0.0)
    target = (wide, advance(pointer_to("bfloat16", job.column_scales), start * n.value), stop - start, squares)
    real = min(stop, hidden) - start
    whole = real - real % PAIR
    x, h_out, x_next = _token_rows(job, n, x, token, start)
    if job.x_next:
        _load_mixes(job, n, token, mixes)
        for column in range(0, whole, PAIR):
            _post_columns(n, x, h_out, x_next, hidden, mixes, column, None)
            _widen_columns(n, x_next, hidden, phi, target, column, None, None)
        if whole < real:
            _post_columns(n, x, h_out, x_next, hidden, mixes, whole, real - whole)
    else:
        for column in range(0, whole, PAIR):
            _widen_columns(n, x, hidden, phi, target, column, None, None)
    for column in range(whole, stop - start, PAIR):
        _widen_columns(n, x_next, hidden, phi, target, column, real - column, real - column - LANES)
    return total((squares[0] + squares[1]) + (squares[2] + squares[3]))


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
        h_pre[j] = splat(plain_nan(gates[j * gate_stride]))
    x = advance(x, token * n.value * hidden)
    h_in = advance(pointer_like(x, job.h_in), token * hidden)
    whole = hidden - hidden % PAIR
    if job.norm_weight == 0:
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
        _scale(row, scale, pointer_to("float32", job.norm_weight), h_in, hidden)
    else:
        _scale(row, scale, pointer_like(x, job.norm_weight), h_in, hidden)
