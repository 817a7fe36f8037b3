"""Argument checks for the public operators. Each error names the argument, what came and what was expected."""

from typing import Any

import torch
from torch import Tensor

from vllm_mhc.configs.spec import MAX_HIDDEN, MAX_STREAMS, MIN_STREAMS, MhcSpec

STREAM_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
OPTIONAL = ("norm_weight", "pre_mix")
_FP32 = torch.float32


def check_sizes(streams: int, hidden: int, dtype: torch.dtype) -> None:
    if not MIN_STREAMS <= streams <= MAX_STREAMS:
        raise ValueError(f"x has n = {streams} streams; expected {MIN_STREAMS} to {MAX_STREAMS}")
    if not 1 <= hidden <= MAX_HIDDEN:
        raise ValueError(f"x has hidden size D = {hidden}; expected 1 to {MAX_HIDDEN}")
    if dtype not in STREAM_DTYPES:
        raise ValueError(f"x has dtype {dtype}; expected one of {STREAM_DTYPES}")


def _require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is {type(value).__name__}; expected a torch.Tensor")


def check(named: dict[str, Any], spec: MhcSpec, is_head: bool = False) -> dict[str, Any]:
    """Hold an operator's arguments against x. Returns them, with a flat h_res made square."""
    x = named["x"]
    _require_tensor("x", x)
    if x.dim() not in (3, 4):
        raise ValueError(f"x has shape {tuple(x.shape)}; expected (T, n, D) or (B, S, n, D)")
    *lead, n, hidden = x.shape
    check_sizes(n, hidden, x.dtype)
    if "pre_mix" in named and spec.delayed_pre != (named["pre_mix"] is not None):
        raise ValueError("pre_mix must be given when spec.delayed_pre is set, and only then")
    h_res = named.get("h_res")
    if isinstance(h_res, Tensor) and h_res.dim() == len(lead) + 1 and h_res.shape == (*lead, n * n):
        named = {**named, "h_res": h_res.unflatten(-1, (n, n))}

    rows, scales = (n, 1) if is_head else (spec.num_logits(n), spec.num_scales)
    has_fp32_gain = getattr(named.get("norm_weight"), "dtype", None) is _FP32
    expected = {
        "h_res": ((*lead, n, n), _FP32),
        "h_out": ((*lead, hidden), x.dtype),
        "h_post": ((*lead, n), _FP32),
        "pre_mix": ((*lead, n), _FP32),
        "phi": ((rows, n * hidden), _FP32),
        "alpha": ((scales,), _FP32),
        "bias": ((rows,), _FP32),
        "norm_weight": ((hidden,), _FP32 if has_fp32_gain else x.dtype),
    }
    for name, value in named.items():
        if name == "x" or (value is None and name in OPTIONAL):
            continue
        _require_tensor(name, value)
        shape, dtype = expected[name]
        if value.shape != shape:
            raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {shape}")
        if value.dtype is not dtype:
            raise ValueError(f"{name} has dtype {value.dtype}; expected {dtype}")
        if value.device != x.device:
            raise ValueError(f"{name} is on device {value.device}; expected {x.device}, like x")
    return named
