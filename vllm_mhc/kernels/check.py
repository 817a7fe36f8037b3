"""Run a backend on its device and compare it with the reference in fp64."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_mhc.errors import BackendWrong
from vllm_mhc.kernels import reference
from vllm_mhc.kernels.backend import Backend, Problem
from vllm_mhc.kernels.reference import Weights


class Sample(NamedTuple):
    """Arguments for every operator."""

    x: Tensor
    h_res: Tensor
    h_out: Tensor
    h_post: Tensor
    weights: Weights
    head_weights: Weights
    pre_mix: Tensor | None


def make_sample(problem: Problem, tokens: int, seed: int = 0) -> Sample:
    """Distinct streams, lopsided mixes and unit-variance logits, so that a swap or transposition shows."""
    generator = torch.Generator().manual_seed(seed)
    n, hidden, spec = problem.streams, problem.hidden, problem.spec

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def put(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return tensor.to(problem.device, dtype)

    def weights(rows: int, scales: int) -> Weights:
        phi = normal(rows, n * hidden).mul_((n * hidden) ** -0.5)
        alpha = torch.tensor([0.9, 0.7, 1.1][:scales], dtype=torch.float32, device="cpu")
        return Weights(put(phi), put(alpha), put(0.5 * normal(rows)))

    x, h_out = normal(tokens, n, hidden), normal(tokens, hidden)
    # The norms' eps only shows on small values.
    x[1::4] *= 2e-3
    h_out[1::4] *= 2e-3
    return Sample(
        x=put(x, problem.dtype),
        h_res=put(normal(tokens, n, n).softmax(-2)),
        h_out=put(h_out, problem.dtype),
        h_post=put(2 * normal(tokens, n).sigmoid()),
        weights=weights(spec.num_logits(n), spec.num_scales)._replace(
            norm_weight=put(1 + 0.3 * normal(hidden), problem.dtype)
        ),
        head_weights=weights(n, 1),
        pre_mix=put(normal(tokens, n).sigmoid()) if spec.delayed_pre else None,
    )


def _exact(tensor: Tensor) -> Tensor:
    return tensor.cpu().double()


def _exact_weights(w: Weights) -> Weights:
    gain = None if w.norm_weight is None else _exact(w.norm_weight)
    return Weights(_exact(w.phi), _exact(w.alpha), _exact(w.bias), gain)


def _excess(got: Tensor, want: Tensor, dtype: torch.dtype, slack: Tensor | float, roundings: int = 0) -> float:
    """The largest error, as a multiple of what is allowed."""
    if got.shape != want.shape or got.dtype != dtype or not got.is_contiguous():
        return torch.inf
    limits = torch.finfo(dtype)
    allowed = slack + roundings * limits.eps / 2 * want.abs().clamp(min=limits.smallest_normal)
    return ((_exact(got) - want).abs() / allowed).nan_to_num(torch.inf, torch.inf).max().item()


def measure(backend: Backend, sample: Sample) -> dict[str, float]:
    """Each result's error as a multiple of what the contract allows: 1 or less passes."""
    x, h_res, h_out, h_post, w, head_w, pre_mix = sample
    spec, tolerance = backend.spec, backend.tolerance

    def row_error(got: Tensor, want: Tensor, relative: float, roundings: int = 1) -> float:
        scale = want.flatten(1).abs().amax(1).view(-1, *[1] * (want.dim() - 1))
        return _excess(got, want, x.dtype, relative * scale, roundings)

    def pre_errors(op: str, got: list[Tensor], streams: Tensor, w: Weights) -> dict[str, float]:
        exact_mix = None if pre_mix is None else _exact(pre_mix)
        want = reference.pre(_exact(streams), _exact_weights(w), spec, exact_mix)
        roundings = 1 if w.norm_weight is None else backend.norm_roundings
        errors = {f"{op} h_in": row_error(got[0], want[0], 4 * tolerance, roundings)}
        for name, ours, exact in zip(("h_post", "h_res", "h_pre"), got[1:], want[1:], strict=False):
            errors[f"{op} {name}"] = _excess(ours, exact, torch.float32, tolerance)
        return errors

    plain = w._replace(norm_weight=None)
    want_next = reference.post(*map(_exact, (x, h_res, h_out, h_post)))
    want_head = reference.head(_exact(x), _exact_weights(head_w), spec)
    x_next, *fused = backend.post_pre(x, h_res, h_out, h_post, w, pre_mix)
    return {
        "post x_next": row_error(backend.post(x, h_res, h_out, h_post), want_next, 2e-6),
        **pre_errors("pre", backend.pre(x, plain, pre_mix), x, plain),
        "post_pre x_next": row_error(x_next, want_next, 2e-6),
        **pre_errors("post_pre", fused, x_next, w),
        "head": row_error(backend.head(x, head_w), want_head, 4 * tolerance),
    }


def verify(backend: Backend) -> None:
    """Raise BackendWrong unless every operator agrees with the reference."""
    for tokens in backend.check_tokens():
        for result, excess in measure(backend, make_sample(backend.problem, tokens)).items():
            if excess > 1:
                raise BackendWrong(
                    f"disagrees with the reference: {result} at T={tokens} is off by {excess:.3g}x the tolerance"
                )
