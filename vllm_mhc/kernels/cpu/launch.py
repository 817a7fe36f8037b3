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
from vllm_mhc.kernels.cpu.job import BLOCK, CHUNK_FLOATS, JOB, TILE_TOKENS
from vllm_mhc.kernels.cpu.projection import partials_size
from vllm_mhc.kernels.cpu.simd import LANES, inline, jit
from vllm_mhc.kernels.cpu.streams import padded_hidden
from vllm_mhc.kernels.cpu.team import plan_teams

TORCH = ctypes.CDLL(torch._C.__file__)  # which finds the symbols of the libraries that it links to as well

_MIN_THREAD_WORK = 100_000  # multiplications; with fewer, a thread costs more to wake than it saves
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
def _whole_lines(floats: int) -> int:
    return (floats + _LINE // 4 - 1) & -(_LINE // 4)


@inline
def _plan_scratch(job: Any) -> None:
    """Each thread's floats. The first line and the two exchanges of a team's first member serve the whole team."""
    partials, waiting = min(job.tokens, BLOCK) * partials_size(job), min(job.tokens, BLOCK) if job.members > 1 else 1
    job.partials_exchange_at = _whole_lines(1)
    job.squares_exchange_at = job.partials_exchange_at + _whole_lines(job.members * partials)
    job.partials_at = job.squares_exchange_at + _whole_lines(job.members * waiting * LANES)
    job.squares_at = job.partials_at + _whole_lines(job.chunks * partials)
    job.wide_at = job.squares_at + _whole_lines(job.chunks * waiting * LANES)
    job.mixes_at = job.wide_at + TILE_TOKENS * CHUNK_FLOATS
    job.rows_at = job.mixes_at + _whole_lines(partials_size(job) * LANES)
    job.extra_at = job.rows_at + waiting * padded_hidden(job)
    job.scratch_size = job.extra_at + _whole_lines(job.extra_size)


@jit
def launch(address: int, is_settled: bool) -> bool:
    """False if nothing ran: there was no memory for the scratch, or `packs.settle` must see phi first."""
    job, memory = record_at(address, JOB), 0
    work = job.tokens * job.streams * job.hidden * (job.rows + job.streams)
    plan_teams(job, max(min(work // _MIN_THREAD_WORK, c_ask("torch_get_num_threads", ())), 1))
    if job.phi and not packs.use_packed(job) and not is_settled:
        return False
    if job.phi or job.extra_size:
        _plan_scratch(job)
        memory = c_call("malloc", (4 * job.threads * job.scratch_size + _LINE,))
        if not memory:
            return False
        job.scratch = (memory + _LINE - 1) & -_LINE
        for first_member in range(0, job.threads, job.members):
            words_at(job.scratch + 4 * first_member * job.scratch_size)[0] = 0  # counts who has arrived
    _ask_for_huge_pages(job.x_next or job.of_x, job.tokens * job.streams * job.hidden * job.item_size)
    _ask_for_huge_pages(job.h_in or job.of_h_out, job.tokens * job.hidden * job.item_size)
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
