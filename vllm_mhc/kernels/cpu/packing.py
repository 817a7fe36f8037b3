"""phi in half the bytes, which is what a decode step waits for.

An entry is a 16-bit integer, times a scale for its row and a bf16 scale for its column. Trained weights have a few
large columns, and these scales keep them from costing the others their precision.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mhc.kernels.cpu.job import TILE_ROWS, chunk_start, count_chunks
from vllm_mhc.kernels.cpu.simd import LANES

MAX_ERROR = 1e-4  # of each row, relative to its norm

_LARGEST = 32766  # leaves room to make up for the neighbour
_LOWER_HALF = 1 << 16
_LINE = 32  # integers
_TINY = torch.finfo(torch.float32).tiny


class Packed(NamedTuple):
    integers: Tensor  # [chunk, tile of rows, stream, pair of vectors, row, column]
    column_scales: Tensor  # [chunk, stream, column]
    row_scales: Tensor  # then 1 for the sum of squares, as in a token's partial sums


def _reading_order(shape: torch.Size, cuts: list[int]) -> Tensor:
    """Indices into (rows, n, columns), in the order in which the kernel reads them."""
    tiles = torch.arange(shape.numel(), device="cpu").view(-1, TILE_ROWS, *shape[1:])
    chunks = (chunk.unflatten(-1, (-1, 2 * LANES)) for chunk in tiles.tensor_split(cuts, -1))
    return torch.cat([chunk.permute(0, 2, 3, 1, 4).flatten() for chunk in chunks])


def _lower_halves(integers: Tensor) -> Tensor:
    """The kernel reads 32 bits for each integer, so its left neighbour comes along as the lower half."""
    return pad(integers[:-1], (1, 0)).remainder(_LOWER_HALF)


def _round(exact: Tensor) -> Tensor:
    integers = exact.round()
    for _ in range(2):
        integers = (exact - _lower_halves(integers) / _LOWER_HALF).round()
    return integers.short()


def pack(phi: Tensor, streams: int, dtype: torch.dtype) -> tuple[Packed, float]:
    """The packed form, and the error of its worst row: NaN if phi is not finite."""
    rows, hidden = len(phi), phi.shape[1] // streams
    chunks = count_chunks(streams, hidden)
    *cuts, width = (chunk_start(hidden, chunks, chunk + 1) for chunk in range(chunks))
    weights = pad(phi.view(rows, streams, hidden), (0, width - hidden, 0, 0, 0, -rows % TILE_ROWS))
    if dtype != torch.bfloat16:  # the kernel reads the even entries, then the odd ones, as it does with bf16 streams
        weights = weights.unflatten(-1, (-1, 2, LANES)).mT.flatten(-3)
    row_scales = weights.abs().amax((1, 2), keepdim=True).clamp(min=_TINY)
    row_scales *= torch.linalg.vector_norm(weights / row_scales, dim=(1, 2), keepdim=True)  # squares may underflow
    unit_rows = weights / row_scales.where(row_scales > 0, 1)
    # A little more than is needed, so that no integer overflows if bf16 rounds the scale down.
    column_scales = (unit_rows.abs().amax(0) * ((1 + 2**-7) / (_LARGEST * _LOWER_HALF))).bfloat16()
    steps = column_scales.float() * _LOWER_HALF

    order = _reading_order(weights.shape, cuts)
    integers = _round((unit_rows / steps.where(steps > 0, 1)).flatten()[order].nan_to_num().clamp(-_LARGEST, _LARGEST))
    as_read = torch.empty_like(weights)
    as_read.view(-1)[order] = integers.float() * _LOWER_HALF + _lower_halves(integers.float())
    errors = torch.linalg.vector_norm(as_read * column_scales - unit_rows, dim=(1, 2), keepdim=True)

    packed = Packed(
        pad(integers, (_LINE, 0))[_LINE:],  # the first has a left neighbour too
        torch.cat([chunk.flatten() for chunk in column_scales.tensor_split(cuts, -1)]),
        pad(row_scales.flatten(), (0, 1), value=1),
    )
    return packed, errors.where(row_scales != 0, 0).max().item()
