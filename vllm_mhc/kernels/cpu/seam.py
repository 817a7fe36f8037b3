"""The kernel that each thread runs. All four operators are this one pass, with steps left out."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from numba import carray, types

from vllm_mhc.kernels.cpu.cache import cached_cfunc
from vllm_mhc.kernels.cpu.gates import compute_mixes, write_mixes
from vllm_mhc.kernels.cpu.job import BLOCK, BLOCK_STRIDE, JOB
from vllm_mhc.kernels.cpu.memory import advance, pointer_like, pointer_to, prefetch
from vllm_mhc.kernels.cpu.projection import padded_rows, project
from vllm_mhc.kernels.cpu.simd import LANES, fixed, inline, jit
from vllm_mhc.kernels.cpu.streams import collapse, post

_thread_index = types.ExternalFunction("omp_get_thread_num", types.int32())
_thread_count = types.ExternalFunction("omp_get_num_threads", types.int32())
_barrier = types.ExternalFunction("GOMP_barrier", types.void())


@inline
def _share(count: int) -> tuple[int, int]:
    """This thread's part of range(count). A lone item goes to the caller's own thread."""
    index, threads = _thread_index(), _thread_count()
    return (count * index + threads - 1) // threads, (count * (index + 1) + threads - 1) // threads


@inline
def _new_streams(job: Any, x: Any) -> Any:
    return pointer_like(x, job.x_next) if job.x_next else x


@jit
def _sweep(job: Any, n: Any, x: Any, first: int, last: int, chunks: tuple[int, int], scratch: Any, sums: Any) -> None:
    """Post-mix a block of tokens and project it, a chunk at a time, while the chunk is still in cache."""
    block = advance(_new_streams(job, x), first * n.value * job.hidden)
    for chunk in range(chunks[0], chunks[1]):
        start, stop = chunk * job.chunk, min((chunk + 1) * job.chunk, job.hidden)
        if job.x_next:
            for token in range(first, last):
                following = (token + 1, start) if token + 1 < last else (first, stop)
                post(job, n, x, token, start, stop, *following)
        partials = advance(sums, chunk * (padded_rows(job) + 1) * BLOCK_STRIDE)
        project(job, n, block, last - first, start, stop, scratch, partials)


@jit
def _finish(job: Any, n: Any, x: Any, first: int, last: int, scratch: Any, sums: Any) -> None:
    """The mixes and h_in of the tokens whose partial sums start at `sums`."""
    mixes, row = advance(scratch, job.mixes_at), advance(scratch, job.row_at)
    for token in range(first, last):
        lane = (token - first) % LANES
        if lane == 0:
            compute_mixes(job, n, advance(sums, token - first), mixes)
        h_pre, stride = advance(mixes, lane), LANES
        if job.next_h_post:
            write_mixes(job, n, h_pre, token)
        if job.pre_mix:
            h_pre, stride = advance(pointer_to("float32", job.pre_mix), token * n.value), 1
        collapse(job, n, _new_streams(job, x), token, h_pre, stride, row)


@inline
def _fetch_small_weights(job: Any, x: Any) -> None:
    """Each would otherwise be one more wait for memory while the other threads idle."""
    prefetch(pointer_to("float32", job.alpha), 0)
    for index in range(0, job.rows + 15, 16):
        prefetch(pointer_to("float32", job.bias), index)
    for index in range(0, job.hidden if job.gain else 0, 32):
        prefetch(pointer_like(x, job.gain), index)


@jit
def _run(job: Any, n: Any, x: Any) -> None:
    first, last = _share(job.tokens)
    zero = types.int64(0)  # a literal would make Numba compile each callee a second time
    if job.phi == 0:
        for token in range(first, last):
            post(job, n, x, token, zero, job.hidden, token + 1, zero)
        return
    shared = pointer_to("float32", job.scratch)
    scratch = advance(shared, _thread_index() * job.scratch_size)
    if job.split_columns:
        # With few tokens, reading phi is most of the work, so each thread reads only its own columns.
        sums = advance(shared, job.partials_at)
        _sweep(job, n, x, zero, job.tokens, _share(job.chunks), scratch, sums)
        if first < last:
            _fetch_small_weights(job, x)
        _barrier()
        _finish(job, n, x, first, last, scratch, advance(sums, first))
        return
    sums = advance(scratch, job.partials_at)
    for start in range(first, last, BLOCK):
        stop = min(start + BLOCK, last)
        _sweep(job, n, x, start, stop, (zero, job.chunks), scratch, sums)
        _finish(job, n, x, start, stop, scratch, sums)


@cache
def compile_kernel(dtype: str, streams: int) -> Any:
    """A C function of a JOB record, for one dtype and number of streams. It is kept on disk."""
    # Numba's cache sees changes to this file and this closure, but not to the files that it calls into.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    version = int.from_bytes(hashlib.sha256(sources).digest()[:4], "little") * LANES

    def kernel(record: Any) -> None:
        _ = version
        job = carray(record, 1, JOB)[0]
        _run(job, fixed(streams), pointer_to(dtype, job.x))

    return cached_cfunc(f"kernel_{dtype}_{streams}_{LANES}", kernel, types.void(types.voidptr), error_model="numpy")
