"""Starts the kernel for a JOB record: finds a packed phi, plans the threads and the scratch, and runs them."""

import ctypes
import mmap
from functools import cache
from typing import Any

import torch
from llvmlite.binding import add_symbol
from numba import types

from vllm_mhc.kernels.cpu import packs
from vllm_mhc.kernels.cpu.cache import SOURCES, cached_cfunc
from vllm_mhc.kernels.cpu.foreign import c_ask, c_call, call_address, record_at, words_at
from vllm_mhc.kernels.cpu.job import BLOCK, BLOCK_STRIDE, CHUNK_FLOATS, JOB, TILE_TOKENS
from vllm_mhc.kernels.cpu.projection import partials_size
from vllm_mhc.kernels.cpu.simd import LANES, inline, jit
from vllm_mhc.kernels.cpu.streams import padded_hidden

TORCH = ctypes.CDLL(torch._C.__file__)  # which finds the symbols of the libraries that it links to as well

_MIN_THREAD_WORK = 1 << 15  # multiplications; with fewer, a thread costs more to wake than it saves
_TEAM_TOKENS = BLOCK  # up to here, threads that share out phi beat threads that each read all of it
_HUGE_PAGE_BYTES = 4 << 20
_MADV_HUGEPAGE, _PAGE, _LINE = getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL), mmap.PAGESIZE, 64


def link(name: str, alias: str | None = None) -> None:
    """Let compiled code call one of torch's C functions."""
    add_symbol(alias or name, ctypes.cast(TORCH[name], ctypes.c_void_p).value)


@inline
def _ask_for_huge_pages(address: int, size: int) -> None:
    """Faulting a large result in 4 KiB at a time takes longer than computing it. NumPy asks for huge pages too."""
    if address and size >= _HUGE_PAGE_BYTES:
        c_call("madvise", (address & -_PAGE, size, _MADV_HUGEPAGE))


@inline
def _plan_threads(job: Any) -> None:
    work = job.tokens * job.streams * job.hidden * (job.rows + job.streams)
    threads = max(min(work // _MIN_THREAD_WORK, c_ask("torch_get_num_threads", ())), 1)
    job.is_one_team = job.tokens <= _TEAM_TOKENS and min(job.tokens, threads) <= job.chunks
    job.threads = min(threads, job.chunks if job.is_one_team else job.tokens)


@inline
def _plan_scratch(job: Any) -> None:
    """Each thread's floats. The partial sums and the squares of h_in serve the whole of its team."""
    block = min(job.tokens, BLOCK)
    job.squares_at = job.chunks * block * partials_size(job)
    job.wide_at = (job.squares_at + job.chunks * BLOCK_STRIDE + _LINE - 1) & -_LINE
    job.mixes_at = job.wide_at + TILE_TOKENS * CHUNK_FLOATS
    job.rows_at = job.mixes_at + partials_size(job) * LANES
    job.scratch_size = job.rows_at + padded_hidden(job) * (block if job.is_one_team else 1)


@jit
def launch(address: int, is_settled: bool) -> bool:
    """False if nothing ran: there was no memory for the scratch, or `packs.settle` must see phi first."""
    job = record_at(address, JOB)
    memory = 0
    _plan_threads(job)
    if job.phi:
        if not packs.use_packed(job) and not is_settled:
            return False
        _plan_scratch(job)
        memory = c_call("malloc", (4 * job.threads * job.scratch_size + 2 * _LINE,))
        if not memory:
            return False
        job.arrivals = (memory + _LINE - 1) & -_LINE  # a cache line to itself
        job.scratch, words_at(job.arrivals)[0] = job.arrivals + _LINE, 0
    _ask_for_huge_pages(job.x_next, job.tokens * job.streams * job.hidden * job.item_size)
    _ask_for_huge_pages(job.h_in, job.tokens * job.hidden * job.item_size)
    if job.threads == 1:
        call_address(job.kernel, address)
    else:
        # GNU's, Intel's and LLVM's runtimes all have this entry point. Going through it instead of Numba's
        # parallel=True shares torch's threads, their count and their pinning, and saves microseconds a call.
        c_call("GOMP_parallel", (job.kernel, address, job.threads, 0))
    c_call("free", (memory,))
    return True


@cache
def compile_launch() -> Any:
    link("torch_get_num_threads")
    version = SOURCES

    def start(address: int) -> bool:
        _ = version
        return launch(address, True)

    return cached_cfunc(f"launch_{LANES}", start, types.boolean(types.int64), error_model="numpy")
