"""How the kernel's threads share out a call.

A team works on the same tokens, and each member on its own chunks of columns. With few tokens the teams are large, so
that phi is read once and the streams stay in one core's cache. With many, each thread is a team by itself.

The chunks' sums are added in pairs, then those in pairs, and so on. There are 2**k chunks and 2**j members, so each
member adds up a branch of that tree, and the result has the same bits for any team.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from vllm_mhc.kernels.cpu.foreign import c_call
from vllm_mhc.kernels.cpu.job import BLOCK
from vllm_mhc.kernels.cpu.memory import advance, load, pointer_to, store
from vllm_mhc.kernels.cpu.simd import FEATURES, LANES, call, emit, inline, jit

_thread_index = types.ExternalFunction("omp_get_thread_num", types.int32())
_thread_count = types.ExternalFunction("omp_get_num_threads", types.int32())
_SPINS = 2048  # tens of microseconds, after which the thread that is awaited may need this core


@inline
def plan_teams(job: Any, threads: int) -> None:
    """The largest teams in which reading phi, and not exchanging sums, is what takes the time."""
    most_tokens, members = min(max(job.rows // 2, 1), BLOCK), 1
    while 2 * members <= min(threads, job.chunks) and job.tokens <= threads // (2 * members) * most_tokens:
        members *= 2
    job.members, job.threads = members, members * min(threads // members, job.tokens)


@inline
def find_place(job: Any) -> tuple[int, int, int]:
    """This thread's index, the number of threads, and the size of a team."""
    if job.threads == 1:
        return 0, 1, 1
    threads = types.int64(_thread_count())  # OpenMP may have given fewer
    return types.int64(_thread_index()), threads, job.members if threads == job.threads else 1


@inline
def share(count: int, index: int, parts: int) -> tuple[int, int]:
    return count * index // parts, count * (index + 1) // parts


@intrinsic
def _arrive(_context: Any, _counter: Any) -> Any:
    def build(builder: Any, address: Any) -> Any:
        return builder.atomic_rmw(
            "add", builder.inttoptr(address, address.type.as_pointer()), address.type(1), "acq_rel"
        )

    return emit(types.int64(types.int64), build)


@intrinsic
def _arrivals(_context: Any, _counter: Any) -> Any:
    def build(builder: Any, address: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(address, address.type.as_pointer()), "acquire", 8)

    return emit(types.int64(types.int64), build)


@intrinsic
def _pause(_context: Any) -> Any:
    """Leaves the core to its other hardware thread for a moment."""

    def build(builder: Any) -> None:
        if "+sse2" in FEATURES:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return emit(types.void(), build)


@inline
def wait_for_team(counter: int, members: int) -> None:
    """OpenMP's own barrier makes a system call, which takes as long as a token's Sinkhorn."""
    everyone, spins = (_arrive(counter) // members + 1) * members, 0
    while _arrivals(counter) < everyone:
        _pause()
        spins += 1
        if spins > _SPINS:
            c_call("sched_yield", ())


@inline
def _add_in_pairs(sums: Any, count: int, size: int) -> None:
    while count > 1:
        count //= 2
        for part in range(count):
            for at in range(0, size, LANES):
                first, second = load(sums, 2 * part * size + at, None), load(sums, (2 * part + 1) * size + at, None)
                store(sums, part * size + at, first + second)


@jit
def add_up(job: Any, team: Any, sums: Any, size: int, exchange_at: int) -> None:
    """`sums` has `size` floats for each of this member's chunks. Its first part becomes the total of all chunks.

    `team` is this member's index, the number of members, and the address of the scratch that they share.
    """
    member, members, shared = team
    _add_in_pairs(sums, job.chunks // members, size)
    if members > 1:
        exchange = advance(pointer_to("float32", shared), exchange_at)
        for at in range(0, size, LANES):
            store(exchange, member * size + at, load(sums, at, None))
        wait_for_team(shared, members)
        for at in range(0, members * size, LANES):
            store(sums, at, load(exchange, at, None))
        _add_in_pairs(sums, members, size)
