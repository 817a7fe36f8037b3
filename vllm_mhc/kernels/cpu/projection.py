"""phi @ x and the sum of squares, for a block of tokens over one chunk of columns. Most of the time goes here."""

from typing import Any

from vllm_mhc.kernels.cpu.job import BLOCK_STRIDE, TILE_ROWS, TILE_TOKENS
from vllm_mhc.kernels.cpu.memory import advance, load, pointer_to, prefetch, store
from vllm_mhc.kernels.cpu.simd import LANES, fixed, fma, inline, jit, local_vectors, splat, total

_TILE = TILE_TOKENS * TILE_ROWS
_LINE = 16  # floats in a cache line
_CARRIERS = 16
_PACES = (0, *(-(-_LINE // carriers) for carriers in range(1, _CARRIERS + 1)))  # floats per token and line
_UNROLL = 32 // LANES  # separate sums, so that none waits for the last addition


@inline
def padded_rows(job: Any) -> int:
    """Also the index of the sum of squares, which follows the rows."""
    return (job.rows + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS


@jit
def _widen(x: Any, wide: Any, width: int) -> Any:
    """Copy to fp32, padded with zeros to a whole vector, and return the squares."""
    squares = local_vectors(_UNROLL)
    for part in range(_UNROLL):
        squares[part] = splat(0.0)
    whole = width - width % (_UNROLL * LANES)
    for column in range(0, whole, _UNROLL * LANES):
        for part in range(_UNROLL):
            values = load(x, column + part * LANES, None)
            store(wide, column + part * LANES, values)
            squares[part] = fma(values, values, squares[part])
    result = splat(0.0)
    for part in range(_UNROLL):
        result = result + squares[part]
    for column in range(whole, width, LANES):
        values = load(x, column, width - column)
        store(wide, column, values)
        result = fma(values, values, result)
    return result


@inline
def _tile_step(tokens: Any, tile: Any, wide: Any, chunk: int, phi_rows: Any, column: int, count: Any) -> None:
    values = local_vectors(TILE_TOKENS)
    for token in range(tokens.value):
        values[token] = load(wide, token * chunk + column, None)
    for row in range(TILE_ROWS):
        weights = load(phi_rows[row], column, count)
        for token in range(tokens.value):
            tile[token * TILE_ROWS + row] = fma(values[token], weights, tile[token * TILE_ROWS + row])


@inline
def _tile_line(tokens: Any, tile: Any, wide: Any, chunk: int, phi_rows: Any, line: int) -> None:
    for part in range(_LINE // LANES):
        _tile_step(tokens, tile, wide, chunk, phi_rows, line * _LINE + part * LANES, None)


@jit
def _tiles(
    tokens: Any, first: int, last: int, job: Any, sums: Any, wide: Any, phi_rows: Any, width: int, ahead: int
) -> None:
    """Add to the sums of tokens first:last, in tiles of `tokens` x TILE_ROWS, and fetch the phi that lies `ahead`.

    Each sum sees the same operations whatever `tokens` is.
    """
    tile, chunk, lines = local_vectors(_TILE), job.chunk, width // _LINE
    # The fetch is spread over the first tokens' tiles, as a burst would stall them.
    carriers = min(job.tokens, _CARRIERS)
    pace = _PACES[carriers]
    sums, wide = advance(sums, first * TILE_ROWS * LANES), advance(wide, first * chunk)
    for token in range(first, last, tokens.value):
        for index in range(tokens.value * TILE_ROWS):
            tile[index] = load(sums, index * LANES, None)
        if token < carriers:
            fetched = ahead + token * lines * pace
            for line in range(lines):
                for row in range(TILE_ROWS):
                    prefetch(phi_rows[row], fetched + line * tokens.value * pace)
                _tile_line(tokens, tile, wide, chunk, phi_rows, line)
        else:
            for line in range(lines):
                _tile_line(tokens, tile, wide, chunk, phi_rows, line)
        for column in range(lines * _LINE, width, LANES):
            _tile_step(tokens, tile, wide, chunk, phi_rows, column, width - column)
        for index in range(tokens.value * TILE_ROWS):
            store(sums, index * LANES, tile[index])
        sums, wide = advance(sums, tokens.value * TILE_ROWS * LANES), advance(wide, tokens.value * chunk)


@inline
def _add_rows(job: Any, tokens: int, sums: Any, wide: Any, phi_rows: Any, width: int, ahead: int) -> None:
    """Whole tiles of tokens, then pairs, then the odd one."""
    paired, single = tokens - tokens % TILE_TOKENS, tokens - tokens % TILE_TOKENS % 2
    _tiles(fixed(TILE_TOKENS), 0, paired, job, sums, wide, phi_rows, width, ahead)
    if paired < single:
        _tiles(fixed(2), paired, single, job, sums, wide, phi_rows, width, ahead)
    if single < tokens:
        _tiles(fixed(1), single, tokens, job, sums, wide, phi_rows, width, ahead)


@inline
def _ahead(job: Any, n: Any, stream: int, row: int, tiles: int) -> int:
    """How far on in phi the tile lies that is read `tiles` tiles after this one."""
    row_length, later_row, later_stream, columns = n.value * job.hidden, row, stream, 0
    for _ in range(tiles):
        later_row += TILE_ROWS
        if later_row >= job.rows:
            later_row, later_stream = 0, later_stream + 1
        if later_stream == n.value:
            later_stream, columns = 0, columns + job.chunk
    return (later_row - row) * row_length + (later_stream - stream) * job.hidden + columns


@jit
def project(job: Any, n: Any, x: Any, tokens: int, start: int, stop: int, scratch: Any, partials: Any) -> None:
    """Write partials[row, token] for columns start:stop of the `tokens` tokens at x."""
    hidden, width, rows, row_length = job.hidden, stop - start, padded_rows(job), n.value * job.hidden
    wide = advance(scratch, job.wide_at)
    sums = advance(scratch, job.sums_at)  # a vector for each [tile of rows, token, row in the tile]
    squares = advance(sums, rows * tokens * LANES)
    for index in range((rows + 1) * tokens):
        store(sums, index * LANES, splat(0.0))

    for stream in range(n.value):
        offset = stream * hidden + start
        for token in range(tokens):
            more = _widen(advance(x, token * row_length + offset), advance(wide, token * job.chunk), width)
            store(squares, token * LANES, load(squares, token * LANES, None) + more)
        phi = advance(pointer_to("float32", job.phi), offset)
        for row in range(0, rows, TILE_ROWS):
            last = job.rows - 1  # a ragged tile repeats the last row into sums that nothing reads
            phi_rows = (
                advance(phi, row * row_length),
                advance(phi, min(row + 1, last) * row_length),
                advance(phi, min(row + 2, last) * row_length),
                advance(phi, min(row + 3, last) * row_length),
            )
            ahead = _ahead(job, n, stream, row, 2 if tokens == 1 else 1)  # one token is through a tile in no time
            _add_rows(job, tokens, advance(sums, row * tokens * LANES), wide, phi_rows, width, ahead)

    for token in range(tokens):
        for row in range(0, rows, TILE_ROWS):
            for part in range(TILE_ROWS):
                index = row * tokens + token * TILE_ROWS + part
                partials[(row + part) * BLOCK_STRIDE + token] = total(load(sums, index * LANES, None))
        partials[rows * BLOCK_STRIDE + token] = total(load(squares, token * LANES, None))
