"""The second half of a seam, as small jobs that need nothing from each other: collapses and residual mixes."""

import triton
import triton.language as tl

from vllm_mhc.kernels.triton.primitives import narrow, padded, token_range
from vllm_mhc.kernels.triton.project import load_streams

# The norm's weight is told apart at run time, which saves compiling every kernel three times.
NO_GAIN, STREAM_GAIN, FP32_GAIN = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _entries(first, COUNT: tl.constexpr, EACH: tl.constexpr):
    """EACH entries for each of COUNT tokens, in one row so that every thread gets its own: (token, position)."""
    position = tl.arange(0, COUNT * EACH)[None, :]
    return first + position // EACH, position


@triton.jit
def _per_token(values, S: tl.constexpr):
    """Each token's sum. A lone token's is a scalar, which reaches every thread without a change of layout."""
    if S.group == 1:
        total = tl.sum(values)
    else:
        total = tl.sum(values.reshape(S.group, values.numel // S.group), 1, keep_dims=True)
    return total


@triton.jit
def _logits(
    partials, alpha, bias, first, token, logit, wanted, tokens, COUNT: tl.constexpr, S: tl.constexpr, M: tl.constexpr
):
    """Sum the splits, in an order that is fixed at compile time, and apply the norm, alpha and bias."""
    stride: tl.constexpr = S.logits + 1
    split = tl.arange(0, padded(S.splits))
    # Past L1: neighbouring records share cache lines, and other SMs may still be writing those.
    record = partials + (token * S.splits + split[:, None]) * stride
    products = tl.load(record + logit, wanted & (split[:, None] < S.splits), 0.0, cache_modifier=".cg")
    squares = ()
    for t in tl.static_range(COUNT):
        ends = partials + ((first + t) * S.splits + split) * stride + S.logits
        squares += (tl.load(ends, (first + t < tokens) & (split < S.splits), 0.0, cache_modifier=".cg"),)
    scale = tl.load(alpha + tl.minimum(logit // S.streams, 2), wanted, 0.0)
    shift = tl.load(bias + logit, wanted, 0.0)
    # Token by token, as scalars. Summed as one tile, they can drag Sinkhorn into a layout that spans warps.
    total = tl.zeros_like(shift)
    for t in tl.static_range(COUNT):
        total = tl.where(token == first + t, tl.sum(squares[t]), total)
    inv_rms = tl.rsqrt(total / (S.streams * S.hidden) + M.norm_eps)
    return tl.fma(tl.sum(products, 0, keep_dims=True) * inv_rms, scale, shift)


@triton.jit
def _gates(partials, alpha, bias, pre_mix, h_post, h_pre, first, tokens, S: tl.constexpr, M: tl.constexpr):
    """Store h_post and a delayed h_pre, and return the collapse's weight for each stream."""
    n: tl.constexpr = S.streams
    count: tl.constexpr = min(2 * n, S.logits)
    token, position = _entries(first, S.group, padded(count))
    logit = position % padded(count)
    wanted = (token < tokens) & (logit < count)
    gates = tl.sigmoid(_logits(partials, alpha, bias, first, token, logit, wanted, tokens, S.group, S, M))
    if h_post is not None:
        tl.store(h_post + token * n + logit - n, gates * M.post_scale + M.post_eps, wanted & (logit >= n))
    gates += M.pre_eps
    if pre_mix is not None:
        tl.store(h_pre + token * n + logit, gates, wanted & (logit < n))
        gates = tl.load(pre_mix + token * n + logit, wanted & (logit < n), 0.0)
    weights = ()
    for i in tl.static_range(n):
        weights += (_per_token(tl.where(logit == i, gates, 0.0), S),)
    return weights


@triton.jit
def _weighted_sum(x, weights, token, live, column, S: tl.constexpr):
    n: tl.constexpr = S.streams
    streams = load_streams(x, token, column, live & (column < S.hidden), S, "evict_first")
    total = weights[0] * streams[0].to(tl.float32)
    for i in tl.static_range(1, n):
        total = tl.fma(weights[i], streams[i].to(tl.float32), total)
    return total


@triton.jit
def _store_h_in(h_in, values, inv_rms, gain, gain32, gain_kind, token, live, column, S: tl.constexpr):
    inside = column < S.hidden
    if gain is not None:
        if gain_kind == STREAM_GAIN:
            values = values * inv_rms * tl.load(gain + column, inside, 0.0).to(tl.float32)
        elif gain_kind == FP32_GAIN:
            values = values * inv_rms * tl.load(gain32 + column, inside, 0.0)
    tl.store(h_in + token * S.hidden + column, narrow(values, h_in.dtype.element_ty, S), live & inside)


@triton.jit
def _collapse(x, weights, gain, gain32, gain_kind, h_in, token, live, S: tl.constexpr, M: tl.constexpr):
    """The first S.row columns wait in registers for the norm. Any beyond them are summed a second time."""
    column = tl.arange(0, S.row)[None, :]
    held = _weighted_sum(x, weights, token, live, column, S)
    squares = _per_token(held * held, S)
    if S.hidden > S.row and gain is not None:
        for start in range(S.row, S.hidden, S.row):
            values = _weighted_sum(x, weights, token, live, start + column, S)
            squares += _per_token(values * values, S)
    inv_rms = tl.rsqrt(squares / S.hidden + M.gain_eps)
    _store_h_in(h_in, held, inv_rms, gain, gain32, gain_kind, token, live, column, S)
    if S.hidden > S.row:
        for start in range(S.row, S.hidden, S.row):
            values = _weighted_sum(x, weights, token, live, start + column, S)
            _store_h_in(h_in, values, inv_rms, gain, gain32, gain_kind, token, live, start + column, S)


@triton.jit
def _normalize(matrix, real, AXIS: tl.constexpr, EPS: tl.constexpr, S: tl.constexpr):
    total = tl.sum(matrix, AXIS, keep_dims=True) + EPS
    if real is not None:
        total = tl.where(real, total, 1.0)
    if S.ptx and EPS > 1e-30:  # no divisor is subnormal, so a division's range checks can leave this serial chain
        matrix *= tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    else:
        matrix /= total
    return matrix


@triton.jit
def _sinkhorn(logits, real, S: tl.constexpr, M: tl.constexpr):
    """On (tokens, n, n). `real` marks the entries that are not padding, or is None if all are."""
    if M.clamped:  # comparisons let NaN through
        logits = tl.where(logits < M.clamp_low, M.clamp_low, tl.where(logits > M.clamp_high, M.clamp_high, logits))
    if real is not None:
        logits = tl.where(real, logits, -3e38)
    matrix = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    if M.softmax_start:
        matrix = _normalize(matrix, real, 2, 0.0, S) + M.hc_eps
    else:
        matrix = _normalize(matrix, real, 2, M.hc_eps, S)
    if real is not None:
        matrix = tl.where(real, matrix, 0.0)
    matrix = _normalize(matrix, real, 1, M.hc_eps, S)
    for _ in range(M.num_iters - 1):
        matrix = _normalize(matrix, real, 2, M.hc_eps, S)
        matrix = _normalize(matrix, real, 1, M.hc_eps, S)
    return matrix


@triton.jit
def _residual_mix(partials, alpha, bias, h_res, first, tokens, S: tl.constexpr, M: tl.constexpr):
    n: tl.constexpr = S.streams
    side: tl.constexpr = padded(n)
    token, position = _entries(first, S.mix_group, side * side)
    i, j = position // side % side, position % side
    real = (i < n) & (j < n)
    wanted = real & (token < tokens)
    if M.identity:
        matrix = tl.where(i == j, 1.0, 0.0)
    else:
        logits = _logits(partials, alpha, bias, first, token, 2 * n + i * n + j, wanted, tokens, S.mix_group, S, M)
        square = logits.reshape(S.mix_group, side, side)
        matrix = _sinkhorn(square, None if side == n else real.reshape(square.shape), S, M).reshape(real.shape)
    tl.store(h_res + token * (n * n) + (i * n + j if M.transpose_res else j * n + i), matrix, wanted)


@triton.jit
def finish(
    x, partials, alpha, bias, gain, gain32, gain_kind, pre_mix, h_in, h_post, h_res, h_pre, tokens, tile, job,
    S: tl.constexpr, M: tl.constexpr,
):  # fmt: skip
    """Run one of a tile's S.jobs jobs. The mixes come first, because they take longest."""
    mixes: tl.constexpr = S.jobs - S.tile // S.group
    first = tile.to(tl.int64) * S.tile + tl.where(job < mixes, job * S.mix_group, (job - mixes) * S.group)
    if first < tokens:
        if job >= mixes:
            weights = _gates(partials, alpha, bias, pre_mix, h_post, h_pre, first, tokens, S, M)
            token, live = token_range(first, tokens, S.group)
            _collapse(x, weights, gain, gain32, gain_kind, h_in, token, live, S, M)
        elif h_res is not None:
            _residual_mix(partials, alpha, bias, h_res, first, tokens, S, M)
