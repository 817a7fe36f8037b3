"""The kernel that each thread runs. All four operators are this one pass, with steps left out."""

from functools import cache
from typing import Any

from numba import carray, types

from vllm_mhc.kernels.cpu.cache import SOURCES, cached_cfunc
from vllm_mhc.kernels.cpu.gates import compute_mixes, write_mixes
from vllm_mhc.kernels.cpu.job import BLOCK, JOB, TILE_TOKENS, chunk_start
from vllm_mhc.kernels.cpu.memory import PAIR, advance, pointer_like, pointer_to, prefetch, store
from vllm_mhc.kernels.cpu.projection import padded_rows, partials_size, project, tile_size
from vllm_mhc.kernels.cpu.simd import LANES, fixed, inline, jit, splat
from vllm_mhc.kernels.cpu.streams import collapse, new_streams, post, post_and_widen

_thread_index = types.ExternalFunction("omp_get_thread_num", types.int32())
_thread_count = types.ExternalFunction("omp_get_num_threads", types.int32())
_barrier = types.ExternalFunction("GOMP_barrier", types.void())
_chunk_start = inline(chunk_start)


@inline
def _share(count: int) -> tuple[int, int]:
    """This thread's part of range(count). A lone item goes to the caller's own thread."""
    index, threads = _thread_index(), _thread_count()
    return (count * index + threads - 1) // threads, (count * (index + 1) + threads - 1) // threads


@jit
def _sweep(job: Any, n: Any, x: Any, phi: Any, tokens: Any, chunks: Any, wide: Any, partials: Any) -> None:
    """Post-mix a block of tokens and project it, a tile and a chunk at a time, while those are still in L1."""
    first, last = tokens
    size, turns = partials_size(job), (last - first + TILE_TOKENS - 1) // TILE_TOKENS
    stop = _chunk_start(job.hidden, job.chunks, chunks[0])
    for chunk in range(chunks[0], chunks[1]):
        start, stop = stop, _chunk_start(job.hidden, job.chunks, chunk + 1)
        if job.column_scales:
            for column in range(stop * n.value, (2 * stop - start) * n.value, 32):
                prefetch(pointer_to("bfloat16", job.column_scales), column)
        token, turn = first, 0
        while token < last:
            count = tile_size(last - token)
            sums = advance(partials, (chunk * min(job.tokens, BLOCK) + token - first) * size)
            for member in range(count):
                squares = post_and_widen(job, n, x, phi, token + member, start, stop, advance(wide, member * PAIR))
                store(sums, (member + 1) * size - LANES, splat(0.0))  # the padding, which is summed too
                sums[member * size + padded_rows(job)] = squares
            token += count
            if token < last:
                upcoming = (token, min(token + TILE_TOKENS, last), start)
            elif chunk + 1 < chunks[1]:
                upcoming = (first, min(first + TILE_TOKENS, last), stop)
            else:
                upcoming = (last, min(last + TILE_TOKENS, job.tokens), 0)
            project(count, job, n, x, phi, wide, sums, (start, stop), (turn, turns), upcoming)
            turn += 1


@jit
def _finish(job: Any, n: Any, x: Any, first: int, last: int, scratch: Any, partials: Any) -> None:
    """The mixes and h_in of tokens first:last, whose partial sums start at `partials`."""
    mixes, row = advance(scratch, job.mixes_at), advance(scratch, job.row_at)
    for token in range(first, last):
        lane = (token - first) % LANES
        if lane == 0:
            compute_mixes(
                job, n, advance(partials, (token - first) * partials_size(job)), min(last - token, LANES), mixes
            )
        h_pre, stride = advance(mixes, lane), LANES
        if job.next_h_post:
            write_mixes(job, n, h_pre, token)
        if job.pre_mix:
            h_pre, stride = advance(pointer_to("float32", job.pre_mix), token * n.value), 1
        collapse(job, n, new_streams(job, x), token, h_pre, stride, row)


@inline
def _fetch_small_weights(job: Any, x: Any) -> None:
    """Each would otherwise be one more wait for memory while the other threads idle."""
    prefetch(pointer_to("float32", job.alpha), 0)
    for index in range(0, job.rows + 15, 16):
        prefetch(pointer_to("float32", job.bias), index)
    for index in range(0, job.hidden if job.norm_weight else 0, 32):
        prefetch(pointer_like(x, job.norm_weight), index)


@jit
def _run(job: Any, n: Any, x: Any, phi: Any) -> None:
    zero = types.int64(0)  # a literal would make Numba compile each callee a second time
    first, last = _share(job.tokens)
    chunks = _share(job.chunks) if job.split_columns else (zero, job.chunks)
    if job.phi == 0:
        if job.split_columns:
            first, last = zero, job.tokens
        start, stop = _chunk_start(job.hidden, job.chunks, chunks[0]), _chunk_start(job.hidden, job.chunks, chunks[1])
        for token in range(first, last):
            post(job, n, x, token, start, stop)
        return
    shared = pointer_to("float32", job.scratch)
    scratch = advance(shared, _thread_index() * job.scratch_size)
    wide = advance(scratch, job.wide_at)
    if job.split_columns:
        # With few tokens, reading phi is most of the work, so each thread reads only its own columns.
        _sweep(job, n, x, phi, (zero, job.tokens), chunks, wide, shared)
        if first < last:
            _fetch_small_weights(job, x)
        _barrier()
        _finish(job, n, x, first, last, scratch, advance(shared, first * partials_size(job)))
        return
    for start in range(first, last, BLOCK):
        stop = min(start + BLOCK, last)
        _sweep(job, n, x, phi, (start, stop), chunks, wide, scratch)
        _finish(job, n, x, start, stop, scratch, scratch)


@cache
def compile_kernel(dtype: str, streams: int, phi_dtype: str = "float32") -> Any:
    """A C function of a JOB record. `phi_dtype` is "float32" or "packed"."""
    version = SOURCES

    def kernel(record: Any) -> None:
        _ = version
        job = carray(record, 1, JOB)[0]
        _run(job, fixed(streams), pointer_to(dtype, job.x), pointer_to(phi_dtype, job.phi))

    name = f"kernel_{dtype}_{streams}_{phi_dtype}_{LANES}"
    return cached_cfunc(name, kernel, types.void(types.voidptr), error_model="numpy")
