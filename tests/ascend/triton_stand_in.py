"""A stand-in for triton-ascend on an NPU. Our host code runs as it is, and each kernel is one op with a CPU body.

tests/kernels/triton runs the real kernels under Triton's interpreter, and compiles them for Ascend.
"""

import sys
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.ascend import vendor_stand_ins

PINNED_TRITON = {"0.23": "3.2.2", "0.30": "3.2.2", "0.35": "3.6.0"}  # by release of vllm-ascend


def _mix(logits, maths):
    if maths.clamped:
        logits = logits.clamp(maths.clamp_low, maths.clamp_high)
    if maths.softmax_start:
        matrix = vendor_stand_ins.sinkhorn(logits, maths.hc_eps, maths.num_iters)
    else:
        matrix = (logits - logits.amax(-1, keepdim=True)).exp()
        for axis in [-1, -2] * maths.num_iters:
            matrix = matrix / (matrix.sum(axis, keepdim=True) + maths.hc_eps)
    return matrix if maths.transpose_res else matrix.mT


def mhc_post(x, h_res, h_out, h_post, x_next, _tokens, _tiling):
    x_next.copy_(vendor_stand_ins.post(x, h_res, h_out, h_post))


def mhc_project(x, h_res, h_out, h_post, x_next, phi, partials, tokens, tiling):
    if h_out is not None:
        mhc_post(x, h_res, h_out, h_post, x_next, tokens, tiling)
    flat = (x if h_out is None else x_next).flatten(-2).float()
    partials.zero_()[..., 0, :] = torch.cat([flat @ phi.T, flat.square().sum(-1, keepdim=True)], -1)


def mhc_finish(
    x, partials, alpha, bias, gain, gain32, gain_kind, pre_mix, h_in, h_post, h_res, h_pre, _, tiling, maths
):
    n, sums = tiling.streams, partials.sum(-2)
    inv_rms = (sums[..., -1:] / (n * tiling.hidden) + maths.norm_eps).rsqrt()
    logits = sums[..., :-1] * inv_rms * alpha[(torch.arange(len(bias)) // n).clamp(max=2)] + bias
    weights = logits[..., :n].sigmoid() + maths.pre_eps
    if pre_mix is not None:
        h_pre.copy_(weights)
        weights = pre_mix
    total = (weights[..., None] * x).sum(-2)
    if gain_kind:
        total = total * (total.square().mean(-1, keepdim=True) + maths.gain_eps).rsqrt() * (gain, gain32)[gain_kind - 1]
    h_in.copy_(total)
    if h_post is not None:
        h_post.copy_(logits[..., n : 2 * n].sigmoid() * maths.post_scale + maths.post_eps)
        h_res.copy_(torch.eye(n) if maths.identity else _mix(logits[..., 2 * n :].unflatten(-1, (n, n)), maths))


def mhc_sinkhorn(values, inv_rms, alpha, bias, h_res, _tokens, tiling, maths):
    n = tiling.streams
    logits = values if inv_rms is None else (values * inv_rms * alpha[2] + bias)[:, 2 * n :].unflatten(-1, (n, n))
    h_res.copy_(_mix(logits, maths))


BODIES = {body.__name__: body for body in (mhc_post, mhc_project, mhc_finish, mhc_sinkhorn)}
_constants = {}  # the arguments that are no tensors, which cannot cross the dispatcher, by their repr


class _Kernel:
    def __init__(self, function):
        self._name = function.__name__

    def __getitem__(self, _grid):
        return self._launch

    def _launch(self, *arguments, **_options):
        constants = [... if torch.is_tensor(argument) else argument for argument in arguments]
        _constants[repr(constants)] = constants
        getattr(torch.ops.triton_stand_in, self._name)(list(filter(torch.is_tensor, arguments)), repr(constants))


def _run(name, tensors, constants):
    tensors = iter(tensors)
    BODIES[name](*(next(tensors) if constant is ... else constant for constant in _constants[constants]))


def _package():
    triton = mock.MagicMock(
        jit=lambda function=None, **_: _Kernel if function is None else _Kernel(function),
        cdiv=lambda a, b: -(-a // b),
        next_power_of_2=lambda size: 1 << (size - 1).bit_length(),
    )
    triton.knobs.runtime.interpret = False
    triton.language.constexpr = lambda value: SimpleNamespace(value=value)
    driver = triton.runtime.driver.active
    driver.get_current_target = lambda: SimpleNamespace(backend="npu", arch="Ascend910B3")
    driver.utils.get_device_properties = lambda _device: {"num_vectorcore": 48}
    cache = SimpleNamespace(FileCacheManager=object)
    return {"triton": triton, "triton.language": triton.language, "triton.runtime.cache": cache}


@contextmanager
def triton_stand_in():
    # Only our modules get it. torch and vLLM would take it for the real one.
    with pytest.MonkeyPatch.context() as patch:
        for name, module in _package().items():
            patch.setitem(sys.modules, name, module)
        import_module("vllm_mhc.kernels.triton.sinkhorn")
    with (
        torch.library._scoped_library("triton_stand_in", "FRAGMENT") as library,
        mock.patch("vllm_mhc.kernels.triton.backend._ACCELERATORS", ("cpu",)),
    ):
        for name in BODIES:
            library.define(f"{name}(Tensor(a!)[] tensors, str constants) -> ()")
            library.impl(name, partial(_run, name), "CPU")
        yield
