"""Launch settings for each architecture. None has been timed: docs/triton.md has the counts behind them."""

from typing import NamedTuple

import triton

from vllm_mhc.errors import BackendMissing, BackendRefused
from vllm_mhc.kernels.backend import Problem

ANY_TOKENS = 2**63
MAX_SPLITS = 128  # a job holds all of a token's partial sums in registers


class Launch(NamedTuple):
    """Settings for the batches of up to `max_tokens`, as `vllm-mhc bench --launch` names them."""

    max_tokens: int
    tile: int  # tokens that one program projects; they share each read of phi
    block: int  # columns of each stream per step
    chunk: int  # columns of each stream per program
    mix_group: int = 1  # tokens per Sinkhorn job
    group: int = 1  # tokens per collapse job
    row: int = 8192  # columns that a collapse holds at once
    lag: int = 0  # 0: two launches. Otherwise one, which finishes a tile so many programs after projecting it
    warps: int = 4
    finish_warps: int = 8  # of the second launch
    stages: int = 2  # of the pipeline that fetches phi
    registers: int = 0  # the most per thread; with 0, ptxas may spill to fit in another program


class Chip(NamedTuple):
    launches: tuple[Launch, ...]  # by rising max_tokens, for n = 4 and 16-bit streams
    post: Launch = Launch(ANY_TOKENS, tile=1, block=1024, chunk=1024)
    tf32: bool = True  # whether tl.dot may use it
    ptx: bool = True  # whether NVIDIA's instructions may be named
    overlap: bool = False  # programmatic dependent launch
    cores: int = 0  # of an NPU


# One step per program and 32 to 112 programs per tile: a token's latency is a single trip to memory.
_DECODE = Launch(64, tile=16, block=64, chunk=64)
# The new streams still fit in L2 between the two launches.
_BETWEEN = Launch(384, tile=32, block=64, chunk=64, mix_group=2)
# A larger tile or chunk would overflow L2; a smaller tile re-reads phi too often, a smaller chunk needs more scratch.
_PREFILL = Launch(ANY_TOKENS, tile=32, block=64, chunk=256, mix_group=8, lag=64, registers=255)
# For unknown cards: no hand-over, no assumption about L2, and little shared memory.
_SAFE = (_DECODE._replace(block=32), Launch(ANY_TOKENS, tile=32, block=32, chunk=256, mix_group=2))

_NVIDIA = {
    80: Chip((_DECODE, _BETWEEN, _PREFILL)),
    90: Chip((_DECODE, _BETWEEN, _PREFILL), overlap=True),
    100: Chip((_DECODE, _BETWEEN._replace(max_tokens=768), _PREFILL), overlap=True),
}


def _ascend(arch: str, cores: int) -> Chip:
    """Two launches, with blocks that fit the unified buffer: 192 KiB on 910B and 910_93, 248 KiB on 950."""
    block = 128 if arch.startswith("Ascend950") else 64
    launch = Launch(ANY_TOKENS, tile=16, block=block, chunk=512, mix_group=4, row=2048)
    return Chip((launch,), post=Launch(ANY_TOKENS, tile=1, block=2048, chunk=2048), tf32=False, ptx=False, cores=cores)


def interpreter_chip(hidden: int) -> Chip:
    """Few, large programs, since each operation is slow; yet both kinds of launch, two splits and two steps."""
    block = max(triton.next_power_of_2(hidden) // 4, 16)
    few = Launch(1, tile=2, block=2 * block, chunk=2 * block, row=2 * block)
    many = Launch(ANY_TOKENS, tile=16, block=block, chunk=2 * block, mix_group=16, group=16, row=4 * block, lag=1)
    return Chip((few, many), post=Launch(ANY_TOKENS, tile=16, block=2 * block, chunk=2 * block), ptx=False)


def device_chip(problem: Problem) -> Chip:
    """The settings for the current device, fitted to the problem."""
    try:
        driver = triton.runtime.driver.active
    except RuntimeError as error:
        raise BackendMissing(f"Triton has no driver for {problem.device.type}: {error}") from error
    target = driver.get_current_target()
    if target.backend == "npu":
        properties = driver.utils.get_device_properties(driver.get_current_device())
        chip = _ascend(target.arch, properties["num_vectorcore"])
    elif target.backend == "cuda" and target.arch >= 80:
        chip = _NVIDIA.get(target.arch, Chip(_SAFE))
    else:
        chip = Chip(_SAFE, tf32=False, ptx=False)
    return chip._replace(launches=tuple(_fit(launch, problem) for launch in chip.launches))


def _fit(launch: Launch, problem: Problem) -> Launch:
    """Shrink the blocks until wider elements or more streams fit on chip, and bound the number of splits."""
    block, row = launch.block, launch.row
    if problem.dtype.itemsize == 4:
        block, row = block // 2, row // 2
    if problem.streams > 4:
        # A block of phi grows with the cube of n.
        block, row = block // (4 if problem.streams == 8 else 2), row // 2
        mix_group = max(launch.mix_group // 4, 1)
        launch = launch._replace(tile=16, chunk=2 * launch.chunk, mix_group=mix_group, warps=8)
    whole = max(triton.next_power_of_2(problem.hidden), 16)
    block = max(min(block, whole), 16)
    chunk = max(min(launch.chunk, whole), triton.cdiv(problem.hidden, MAX_SPLITS * block) * block)
    return launch._replace(block=block, chunk=chunk, row=min(row, whole))


def pick(launches: tuple[Launch, ...], tokens: int) -> Launch:
    """The first launch that takes so many tokens, or else the last."""
    for launch in launches:
        if tokens <= launch.max_tokens:
            break
    return launch


def validate(launch: Launch) -> None:
    """Settings may come from the command line."""
    for name in ("tile", "block", "mix_group", "group", "row", "warps", "finish_warps"):
        if (value := getattr(launch, name)) < 1 or value.bit_count() != 1:
            raise BackendRefused(f"{name} is {value}; expected a power of two")
    if launch.chunk < 1 or launch.chunk % launch.block:
        raise BackendRefused(f"chunk is {launch.chunk}; expected a multiple of block, {launch.block}")
    if (largest := max(launch.group, launch.mix_group)) > launch.tile:
        raise BackendRefused(f"tile is {launch.tile}; expected at least group and mix_group, {largest}")
    if launch.lag < 0:
        raise BackendRefused(f"lag is {launch.lag}; expected 0 or more")
