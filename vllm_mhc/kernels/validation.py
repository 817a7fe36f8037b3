"""Argument checks for the public operators. Each error names the argument, what came and what was expected."""

import torch
from torch import Tensor

from vllm_mhc.configs.spec import MAX_HIDDEN, MAX_STREAMS, MIN_STREAMS, MhcSpec

STREAM_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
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


class Streams:
    """The layout of a valid x, against which the other arguments are checked."""

    __slots__ = ("device", "dtype", "hidden", "lead", "n")

    def __init__(self, x: Tensor) -> None:
        _require_tensor("x", x)
        shape = tuple(x.shape)
        if len(shape) not in (3, 4):
            raise ValueError(f"x has shape {shape}; expected (T, n, D) or (B, S, n, D)")
        self.lead, self.n, self.hidden = shape[:-2], shape[-2], shape[-1]
        self.dtype, self.device = x.dtype, x.device
        check_sizes(self.n, self.hidden, self.dtype)

    def _expect(self, name: str, value: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if isinstance(value, Tensor) and value.shape == shape and value.dtype is dtype and value.device == self.device:
            return
        _require_tensor(name, value)
        if value.shape != shape:
            raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {shape}")
        if value.dtype is not dtype:
            raise ValueError(f"{name} has dtype {value.dtype}; expected {dtype}")
        raise ValueError(f"{name} is on device {value.device}; expected {self.device}, like x")

    def check_post(self, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
        """Returns h_res as square matrices."""
        lead, n = self.lead, self.n
        if isinstance(h_res, Tensor) and h_res.dim() == len(lead) + 1 and h_res.shape == (*lead, n * n):
            h_res = h_res.unflatten(-1, (n, n))
        self._expect("h_res", h_res, (*lead, n, n), _FP32)
        self._expect("h_out", h_out, (*lead, self.hidden), self.dtype)
        self._expect("h_post", h_post, (*lead, n), _FP32)
        return h_res

    def check_weights(self, phi: Tensor, alpha: Tensor, bias: Tensor, rows: int, scales: int) -> None:
        self._expect("phi", phi, (rows, self.n * self.hidden), _FP32)
        self._expect("alpha", alpha, (scales,), _FP32)
        self._expect("bias", bias, (rows,), _FP32)

    def check_pre(
        self,
        phi: Tensor,
        alpha: Tensor,
        bias: Tensor,
        gain: Tensor | None,
        pre_mix: Tensor | None,
        spec: MhcSpec,
    ) -> None:
        self.check_weights(phi, alpha, bias, spec.num_logits(self.n), spec.num_scales)
        if gain is not None:
            is_fp32 = getattr(gain, "dtype", None) is _FP32
            self._expect("norm_weight", gain, (self.hidden,), _FP32 if is_fp32 else self.dtype)
        if spec.delayed_pre != (pre_mix is not None):
            raise ValueError("pre_mix must be given when spec.delayed_pre is set, and only then")
        if pre_mix is not None:
            self._expect("pre_mix", pre_mix, (*self.lead, self.n), _FP32)
