"""The passes that read or write whole streams: the post-mix, the widening, and the collapse with its RMSNorm."""

from typing import Any

import numpy as np

from vllm_mhc.configs.spec import MAX_STREAMS
from vllm_mhc.kernels.cpu.job import TILE_TOKENS, UNIT, chunk_start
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
    prefetch_to_write,
    store,
    store_pair,
)
from vllm_mhc.kernels.cpu.simd import LANES, fma, inline, jit, local_floats, local_vectors, splat, total

_MAX_MIXES = MAX_STREAMS * (MAX_STREAMS + 1)
_MAX_MIXED = 2 * MAX_STREAMS
_chunk_start = inline(chunk_start)


@inline
def padded_hidden(job: Any) -> int:
    return (job.hidden + UNIT - 1) // UNIT * UNIT


@inline
def chunk_columns(job: Any, first: int, last: int) -> tuple[int, int]:
    return _chunk_start(job.hidden, job.chunks, first), _chunk_start(job.hidden, job.chunks, last)


@inline
def new_streams(job: Any, x: Any) -> Any:
    return pointer_like(x, job.x_next) if job.x_next else x


@inline
def fetch_stream(job: Any, n: Any, x: Any, token: int, stream: int, start: int, width: int) -> None:
    """Start loading what the post and the widening will touch."""
    first, line = (token * n.value + stream) * job.hidden + start, 64 // item_size(x)
    x_next = new_streams(job, x)
    for column in range(first, first + width, line):
        prefetch(x, column)
        if job.x_next:
            prefetch_to_write(x_next, column)
    for column in range(stream * line, width if job.x_next else 0, n.value * line):
        prefetch(pointer_like(x, job.h_out), token * job.hidden + start + column)


@inline
def _load_mixes(job: Any, n: Any, token: int, mixes: Any) -> None:
    h_post, h_res = pointer_to("float32", job.h_post), pointer_to("float32", job.h_res)
    for i in range(n.value):
        mixes[i] = plain_nan(h_post[token * n.value + i])
    for i in range(n.value * n.value):
        mixes[n.value + i] = plain_nan(h_res[token * n.value * n.value + i])


@inline
def _mix(n: Any, x: Any, h_out: Any, hidden: int, mixes: Any, column: int, count: Any, mixed: Any) -> None:
    """Write a pair of vectors of each new stream to `mixed`."""
    a, b = load_pair(h_out, column, count, x)
    for i in range(n.value):
        mixed[2 * i], mixed[2 * i + 1] = splat(mixes[i]) * a, splat(mixes[i]) * b
    for j in range(n.value):
        a, b = load_pair(x, j * hidden + column, count, x)
        for i in range(n.value):
            mix = splat(mixes[(j + 1) * n.value + i])
            mixed[2 * i], mixed[2 * i + 1] = fma(mix, a, mixed[2 * i]), fma(mix, b, mixed[2 * i + 1])


@inline
def _post_columns(n: Any, x: Any, h_out: Any, x_next: Any, hidden: int, mixes: Any, column: int, count: Any) -> None:
    mixed = local_vectors(_MAX_MIXED)
    _mix(n, x, h_out, hidden, mixes, column, count, mixed)
    for i in range(n.value):
        store_pair(x_next, i * hidden + column, count, mixed[2 * i], mixed[2 * i + 1])


@inline
def _token_rows(job: Any, n: Any, x: Any, token: int, start: int) -> Any:
    """One token's x, h_out and new streams, from column `start`."""
    first = token * n.value * job.hidden + start
    h_out = advance(pointer_like(x, job.h_out), token * job.hidden + start)
    return advance(x, first), h_out, advance(new_streams(job, x), first)


@jit
def post(job: Any, n: Any, x: Any, token: int, start: int, stop: int) -> None:
    """Columns start:stop of one token's new streams, while fetching those of the next token."""
    hidden, mixes = job.hidden, local_floats(_MAX_MIXES)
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
def _widen(x: Any, phi: Any, target: Any, stream: int, column: int, left: Any, left_in_second: Any) -> None:
    """A pair of one stream's vectors, in the order of phi's columns. A packed phi has the order that is cheapest."""
    hidden, width, wide, scales, squares = target
    source, index, at = stream * hidden + column, stream * width + column, stream % 2 * 2
    if is_packed(phi):
        a, b = load_pair(x, source, left, x)
    else:
        a, b = load(x, source, left), load(x, source + LANES, left_in_second)
    squares[at], squares[at + 1] = fma(a, a, squares[at]), fma(b, b, squares[at + 1])
    if is_packed(phi):
        scale_a, scale_b = load_pair(scales, index, None, scales)
        a, b = a * scale_a, b * scale_b
    store(wide, index * TILE_TOKENS, a)
    store(wide, index * TILE_TOKENS + LANES, b)


@jit
def post_and_widen(job: Any, n: Any, x: Any, phi: Any, token: int, start: int, stop: int, wide: Any) -> Any:
    """One token's chunk: post-mix it if there is a post, copy it to `wide`, and return its sum of squares."""
    hidden, mixes, mixed, squares = job.hidden, local_floats(_MAX_MIXES), local_vectors(_MAX_MIXED), local_vectors(4)
    for index in range(4):
        squares[index] = splat(0.0)
    scales = advance(pointer_to("bfloat16", job.column_scales), start * n.value)
    target, real = (hidden, stop - start, wide, scales, squares), min(stop, hidden) - start
    whole = real - real % PAIR
    x, h_out, x_next = _token_rows(job, n, x, token, start)
    if job.x_next:
        _load_mixes(job, n, token, mixes)
        for column in range(0, whole, PAIR):
            _mix(n, x, h_out, hidden, mixes, column, None, mixed)
            for stream in range(n.value):
                store_pair(x_next, stream * hidden + column, None, mixed[2 * stream], mixed[2 * stream + 1])
                _widen(x_next, phi, target, stream, column, None, None)  # LLVM keeps what was stored in a register
        if whole < real:
            _post_columns(n, x, h_out, x_next, hidden, mixes, whole, real - whole)
    else:
        for column in range(0, whole, PAIR):
            for stream in range(n.value):
                _widen(x, phi, target, stream, column, None, None)
    for column in range(whole, stop - start, PAIR):
        for stream in range(n.value):
            _widen(x_next, phi, target, stream, column, real - column, real - column - LANES)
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


@inline
def _scale(row: Any, scale: Any, gain: Any, h_in: Any, start: int, stop: int) -> None:
    whole = stop - stop % PAIR
    for column in range(start, whole, PAIR):
        _scale_columns(row, scale, gain, h_in, column, None)
    if whole < stop:
        _scale_columns(row, scale, gain, h_in, whole, stop - whole)


@inline
def _collapse_columns(n: Any, x: Any, hidden: int, h_pre: Any, target: Any, column: int, count: Any) -> None:
    has_norm, h_in, row, squares = target
    a, b = _weighted_sum(n, x, hidden, h_pre, column, count)
    if has_norm:
        squares[0], squares[1] = fma(a, a, squares[0]), fma(b, b, squares[1])
        store_pair(row, column, None, a, b)
    else:
        store_pair(h_in, column, count, a, b)


@jit
def collapse(job: Any, n: Any, x: Any, token: int, chunks: Any, gates: Any, row: Any, totals: Any) -> None:
    """These chunks of a token's h_in.

    With a norm they wait in `row` as fp32, so that they are rounded once, and a vector of each chunk's squares in
    `totals`. That and `gates` are each a pointer and a stride.
    """
    hidden, h_pre, squares = job.hidden, local_vectors(MAX_STREAMS), local_vectors(2)
    for j in range(n.value):
        h_pre[j] = splat(plain_nan(gates[0][j * gates[1]]))
    x = advance(x, token * n.value * hidden)
    target = (job.norm_weight != 0, advance(pointer_like(x, job.h_in), token * hidden), row, squares)
    for chunk in range(chunks[0], chunks[1]):
        start, stop = chunk_columns(job, chunk, chunk + 1)
        whole = min(stop, hidden - hidden % PAIR)
        squares[0] = squares[1] = splat(0.0)
        for column in range(start, whole, PAIR):
            _collapse_columns(n, x, hidden, h_pre, target, column, None)
        if whole < min(stop, hidden):
            _collapse_columns(n, x, hidden, h_pre, target, whole, hidden - whole)
        store(totals[0], (chunk - chunks[0]) * totals[1], squares[0] + squares[1])


@jit
def normalise(job: Any, x: Any, token: int, chunks: Any, row: Any, squares: Any) -> None:
    """These chunks of a token's h_in, given the squares of all of them."""
    scale = splat(1.0 / np.sqrt(total(squares) / job.hidden + job.gain_eps))
    h_in = advance(pointer_like(x, job.h_in), token * job.hidden)
    start, stop = chunk_columns(job, chunks[0], chunks[1])
    if job.gain_is_fp32:
        _scale(row, scale, pointer_to("float32", job.norm_weight), h_in, start, min(stop, job.hidden))
    else:
        _scale(row, scale, pointer_like(x, job.norm_weight), h_in, start, min(stop, job.hidden))
