"""Allocates the gradients, runs backward.py on them, and adds up the small ones that it leaves in parts."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_mhc.kernels.backend import Arguments
from vllm_mhc.kernels.cpu.backward import note_size, scratch_areas
from vllm_mhc.kernels.cpu.job import BLOCK, UNIT
from vllm_mhc.kernels.cpu.products import TILE_SUMS
from vllm_mhc.kernels.gradients import INPUTS, alpha_gradient

_IN_PARTS = ("alpha", "bias", "norm_weight")


def run_backward(job: np.ndarray, arguments: Arguments, launch: Callable[..., None]) -> list[Tensor]:
    given = {name: tensor for name, tensor in arguments.items() if tensor is not None}
    x, rows, gain = given["x"], int(job["rows"]), given.get("norm_weight")
    tokens, (n, hidden) = x.shape[:-2].numel(), x.shape[-2:]
    grads = {name: torch.empty_like(given[name]) for name in INPUTS if name in given and name not in _IN_PARTS}
    parts = {}
    if rows:
        wide_gain = given["phi"].new_ones(hidden) if gain is None else gain.float()
        parts["wide_gain"] = wide_gain = pad(wide_gain, (0, -hidden % UNIT))
        parts["of_gain"] = wide_gain.new_zeros(-(-tokens // BLOCK), len(wide_gain))
        parts["notes"] = wide_gain.new_zeros(tokens + TILE_SUMS, note_size(n, rows))  # a tile may read past the last
    job["extra_size"] = scratch_areas(n, rows, int(job["num_iters"]))[-1]
    read_by_pre = given.pop("x_next", x)
    launch(job, read_by_pre, given | parts | {"x_before": x} | {f"of_{name}": grad for name, grad in grads.items()})
    if rows:
        of_bias, of_alpha = parts["notes"][:, : 2 * rows].sum(0, dtype=torch.float64).chunk(2)
        grads |= {"bias": of_bias.float(), "alpha": alpha_gradient(of_alpha, n).float()}
    if gain is not None:
        grads["norm_weight"] = parts["of_gain"][:, :hidden].sum(0, dtype=torch.float64).to(gain.dtype)
    return [grads[name] for name in INPUTS if name in grads]
