"""How the kernel's threads share out a call.

A team works on the same tokens, and each member on its own chunks of columns. With few tokens all threads are one team,
so that phi is read once and the streams stay in one core's cache. With many, each thread is a team by itself.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from vllm_mhc.kernels.cpu.foreign import c_call
from vllm_mhc.kernels.cpu.simd import emit, inline

_thread_index = types.ExternalFunction("omp_get_thread_num", types.int32())
_thread_count = types.ExternalFunction("omp_get_num_threads", types.int32())
_SPINS = 1 << 14  # some microseconds, after which the thread that is awaited may need this core


@inline
def find_place(job: Any) -> tuple[int, int]:
    """This thread's index, and the number of threads. OpenMP may have given fewer than were asked for."""
    if job.threads == 1:
        return 0, 1
    return types.int64(_thread_index()), types.int64(_thread_count())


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


@inline
def wait_for_team(job: Any, members: int) -> None:
    """OpenMP's own barrier makes a system call, which takes as long as a token's Sinkhorn."""
    if members > 1:
        everyone, spins = (_arrive(job.arrivals) // members + 1) * members, 0
        while _arrivals(job.arrivals) < everyone:
            spins += 1
            if spins > _SPINS:
                c_call("sched_yield", ())
