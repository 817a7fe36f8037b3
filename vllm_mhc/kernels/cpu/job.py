"""What Python hands to the kernel: one record of addresses, sizes and options, and a scratch area."""

import struct

import numpy as np

from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.kernels.cpu.simd import LANES, REGISTERS

# The projection's register tile: TILE_TOKENS x TILE_ROWS sums, beside TILE_TOKENS + 1 operands.
TILE_ROWS = 4
TILE_TOKENS = 6 if REGISTERS == 32 else 3
BLOCK = 48  # tokens that share one pass over phi
MAX_CHUNK = 512  # columns per chunk: one tile of phi and of the streams then stays in L1
BLOCK_STRIDE = BLOCK + 16  # of arrays with a token per lane: room for a vector that starts at the last token

# An address of 0 leaves out the step that needs it.
POST_FIELDS = ("h_res", "h_out", "h_post", "x_next")
PRE_FIELDS = ("phi", "alpha", "bias", "gain", "pre_mix", "h_in", "next_h_post", "next_h_res", "h_pre")
_PER_CALL = ("x", *POST_FIELDS, *PRE_FIELDS, "scratch", "tokens", "rows", "gain_is_fp32", "split_columns")
_SIZES = ("hidden", "chunk", "chunks", "num_iters", "softmax_start", "transpose_res")
_OFFSETS = ("partials_at", "wide_at", "sums_at", "mixes_at", "row_at", "scratch_size")
_NUMBERS = ("hc_eps", "norm_eps", "pre_eps", "gain_eps", "post_eps", "post_scale", "clamp_low", "clamp_high")

JOB = np.dtype([(name, "i8") for name in _PER_CALL + _SIZES + _OFFSETS] + [(name, "f4") for name in _NUMBERS])
pack_call = struct.Struct(f"{len(_PER_CALL)}q").pack


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def plan(streams: int, hidden: int, spec: MhcSpec) -> tuple[bytes, int, int]:
    """The fixed end of the record, the number of chunks, and the floats of scratch that each thread needs.

    The chunks fix the order of every sum, so they depend on the hidden size and nothing else.
    """
    chunks = 1 if hidden <= MAX_CHUNK // 2 else _round_up(hidden, 2 * MAX_CHUNK) // MAX_CHUNK
    chunk = _round_up(-(-hidden // chunks), 32)
    chunks = -(-hidden // chunk)
    rows = _round_up(spec.num_logits(streams), TILE_ROWS) + 1  # the last is the sum of squares
    areas = (chunks * rows * BLOCK_STRIDE, BLOCK * chunk, BLOCK * rows * LANES, rows * LANES, hidden + 2 * LANES)
    offsets = [0]
    for floats in areas:
        offsets.append(offsets[-1] + _round_up(floats, 16))
    sizes = (hidden, chunk, chunks, spec.num_iters, spec.sinkhorn_start == "softmax", spec.transpose_res)
    eps = (spec.hc_eps, spec.norm_eps, spec.h_pre_eps, spec.h_in_eps, spec.post_eps)
    numbers = (*eps, spec.post_scale, *(spec.res_clamp or (-np.inf, np.inf)))
    return struct.pack(f"{len(_SIZES + _OFFSETS)}q{len(_NUMBERS)}f", *sizes, *offsets, *numbers), chunks, offsets[-1]
