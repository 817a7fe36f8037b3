"""phi @ x and the sum of squares, for a block of tokens over one chunk of columns. Most of the time goes here."""

from typing import Any

from vllm_mhc.kernels.cpu.job import BLOCK_STRIDE, TILE_ROWS, TILE_TOKENS
from vllm_mhc.kernels.cpu.memory import advance, load, pointer_to, prefetch, store
from vllm_mhc.kernels.cpu.simd import LANES, fixed, fma, inline, jit, local_vectors, splat, total

_TILE = TILE_TOKENS * TILE_ROWS


@inline
def padded_rows(job: Any) -> int:
    """Also the index of the sum of squares, which follows the rows."""
    return (job.rows + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS


@jit
def _widen(x: Any, wide: Any, width: int) -> Any:
    """Copy to fp32, padded with zeros to a whole vector, and return the squares."""
    squares = others = splat(0.0)
    for column in range(0, width, LANES):
        values = load(x, column, None) if column + LANES <= width else load(x, column, width - column)
        store(wide, column, values)
        squares, others = others, fma(values, values, squares)  # two sums, so that neither waits for the last
    return squares + others


@inline
def _tile_step(tokens: Any, tile: Any, wide: Any, chunk: int, phi_rows: Any, column: int, count: Any) -> None:
    values = local_vectors(TILE_TOKENS)
    for token in range(tokens.value):
        values[token] = load(wide, token * chunk + column, None)
    for row in range(TILE_ROWS):
        weights = load(phi_rows[row], column, count)
        for token in range(tokens.value):
            tile[token * TILE_ROWS + row] = fma(values[token], weights, tile[token * TILE_ROWS + row])


@jit
def _tile(tokens: Any, sums: Any, stride: int, wide: Any, chunk: int, phi_rows: Any, width: int, ahead: int) -> None:
    """Add to the sums of `tokens` x TILE_ROWS. Each sum sees the same operations whatever `tokens` is."""
    tile = local_vectors(_TILE)
    for token in range(tokens.value):
        for row in range(TILE_ROWS):
            tile[token * TILE_ROWS + row] = load(sums, token * stride + row * LANES, None)
    column = 0
    while column + LANES <= width:
        if tokens.value < TILE_TOKENS:
            for row in range(TILE_ROWS):
                prefetch(phi_rows[row], ahead + column)
        else:
            prefetch(phi_rows[0], ahead + column)
        _tile_step(tokens, tile, wide, chunk, phi_rows, column, None)
        column += LANES
    if column < width:
        _tile_step(tokens, tile, wide, chunk, phi_rows, column, width - column)
    for token in range(tokens.value):
        for row in range(TILE_ROWS):
            store(sums, token * stride + row * LANES, tile[token * TILE_ROWS + row])


@jit
def project(job: Any, n: Any, x: Any, tokens: int, start: int, stop: int, scratch: Any, partials: Any) -> None:
    """Write partials[row, token] for columns start:stop of the `tokens` tokens at x."""
    hidden, chunk, width, rows = job.hidden, job.chunk, stop - start, padded_rows(job)
    wide, sums = advance(scratch, job.wide_at), advance(scratch, job.sums_at)
    stride, row_length = (rows + 1) * LANES, n.value * hidden
    for index in range(0, tokens * stride, LANES):
        store(sums, index, splat(0.0))

    for stream in range(n.value):
        offset = stream * hidden + start
        for token in range(tokens):
            squares = _widen(advance(x, token * row_length + offset), advance(wide, token * chunk), width)
            index = token * stride + rows * LANES
            store(sums, index, load(sums, index, None) + squares)
        phi = advance(pointer_to("float32", job.phi), offset)
        for row in range(0, rows, TILE_ROWS):
            last = job.rows - 1  # a ragged tile repeats the last row into sums that nothing reads
            phi_rows = (
                advance(phi, row * row_length),
                advance(phi, min(row + 1, last) * row_length),
                advance(phi, min(row + 2, last) * row_length),
                advance(phi, min(row + 3, last) * row_length),
            )
            if row + TILE_ROWS < rows:
                ahead = TILE_ROWS * row_length
            elif stream + 1 < n.value:
                ahead = hidden - row * row_length
            else:
                ahead = chunk - stream * hidden - row * row_length
            token = 0
            while token < tokens:
                at, values = advance(sums, token * stride + row * LANES), advance(wide, token * chunk)
                if tokens - token >= TILE_TOKENS:
                    turn = token // TILE_TOKENS % TILE_ROWS * row_length
                    _tile(fixed(TILE_TOKENS), at, stride, values, chunk, phi_rows, width, ahead + turn)
                    token += TILE_TOKENS
                elif tokens - token >= 2:
                    _tile(fixed(2), at, stride, values, chunk, phi_rows, width, ahead)
                    token += 2
                else:
                    _tile(fixed(1), at, stride, values, chunk, phi_rows, width, ahead)
                    token += 1

    for token in range(tokens):
        for row in range(rows + 1):
            partials[row * BLOCK_STRIDE + token] = total(load(sums, token * stride + row * LANES, None))
