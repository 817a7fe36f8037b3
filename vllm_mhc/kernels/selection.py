"""Choose the first backend that is present, covers the problem and passes the start-up check."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pkgutil import resolve_name
from typing import NamedTuple

import torch

from vllm_mhc import envs
from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.errors import BackendCrashed, BackendError, BackendMissing, BackendRefused, BackendWrong
from vllm_mhc.kernels.backend import Backend, Problem, ReferenceBackend
from vllm_mhc.kernels.check import verify
from vllm_mhc.log import logger

# Named by string, so that a device library is imported only when its backend is tried.
BACKENDS = {
    "cann": "vllm_mhc.kernels.ascend.cann:CannBackend",
    "vllm-ascend": "vllm_mhc.kernels.ascend.vllm_ascend:VllmAscendBackend",
    "torch-npu": "vllm_mhc.kernels.ascend.torch_npu:TorchNpuBackend",
    "triton": "vllm_mhc.kernels.triton.backend:TritonBackend",
    "cpu": "vllm_mhc.kernels.cpu.backend:CpuBackend",
    "reference": "vllm_mhc.kernels.backend:ReferenceBackend",
}

# By device type, best first. The reference follows on every device.
PREFERENCE = {
    "npu": ("cann", "vllm-ascend", "torch-npu"),
    "cuda": ("triton",),
    "cpu": ("cpu",),
}

_in_use: ContextVar[str | None] = ContextVar("mhc_backend", default=None)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's operator calls on one backend, whatever VLLM_MHC_BACKEND says."""
    if name not in BACKENDS:
        raise ValueError(f"name is {name!r}; expected one of {', '.join(BACKENDS)}")
    token = _in_use.set(name)
    try:
        yield
    finally:
        _in_use.reset(token)


class Choice(NamedTuple):
    backend: Backend
    failures: dict[str, BackendError]  # of the better backends that crashed or were wrong


def _build(name: str, problem: Problem) -> Backend:
    try:
        backend: Backend = resolve_name(BACKENDS[name])(problem)
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("vllm_mhc"):
            raise
        raise BackendMissing(str(error)) from error
    # The reference is the last resort, and as invariant as torch's matmul, which vLLM replaces under this switch.
    if problem.batch_invariant and not backend.batch_invariant and name != ReferenceBackend.name:
        raise BackendRefused(f"{envs.BATCH_INVARIANT} is set, but its ops are not batch-invariant")
    return backend


@contextmanager
def _crash_unless(declared: type[BackendError]) -> Iterator[None]:
    try:
        yield
    except declared:
        raise
    except Exception as error:  # vendor libraries and compilers fail with any type
        raise BackendCrashed(f"{type(error).__name__}: {error}") from error


@torch.no_grad()
def checked_backend(name: str, problem: Problem) -> Backend:
    """Build one backend and hold it against the reference. The BackendError's type says what stood in the way."""
    with _crash_unless(BackendError):
        backend = _build(name, problem)
    with _crash_unless(BackendWrong):
        verify(backend)
    return backend


def _is_capturing(device: torch.device) -> bool:
    return device.type in ("cuda", "npu") and getattr(torch, device.type).is_current_stream_capturing()


def _forced(name: str, problem: Problem) -> Choice:
    if name not in BACKENDS:
        raise BackendError(f"{envs.BACKEND} is {name!r}; expected one of {', '.join(BACKENDS)}")
    try:
        return Choice(checked_backend(name, problem), {})
    except BackendError as error:
        asked = f"use_backend({name!r})" if _in_use.get() else f"{envs.BACKEND}={name}"
        raise type(error)(f"{asked} cannot be used for {problem}: {error}") from error


def _best(problem: Problem) -> Choice:
    failures: dict[str, BackendError] = {}
    for name in PREFERENCE.get(problem.device.type, ()):
        try:
            return Choice(checked_backend(name, problem), failures)
        except BackendError as error:
            if error.is_failure:
                logger.error("Skipping mHC backend %s: %s. Please report this, with `vllm-mhc doctor`.", name, error)
                failures[name] = type(error)(str(error))  # without the traceback, which holds tensors
            else:
                logger.warning("Skipping mHC backend %s: %s", name, error)
    return Choice(checked_backend(ReferenceBackend.name, problem), failures)


@cache
def _choose(
    device: torch.device, dtype: torch.dtype, n: int, hidden: int, key: str, forced: str | None, batch_invariant: bool
) -> Choice:
    problem = Problem(device, dtype, n, hidden, MhcSpec.from_key(key), batch_invariant)
    if _is_capturing(device):
        raise BackendError(f"call vllm_mhc.ops.warm_up for {problem} before capturing a graph")
    choice = _forced(forced, problem) if forced else _best(problem)
    if isinstance(choice.backend, ReferenceBackend):
        hint = f" {envs.BACKEND}=triton tries our own fused kernels." if device.type == "npu" else ""
        logger.warning("Using mHC backend reference (%s), which is unfused and slow.%s", problem, hint)
    else:
        logger.info("Using mHC backend %s (%s)", choice.backend.name, problem)
    return choice


def choose(device: torch.device, dtype: torch.dtype, streams: int, hidden: int, spec_key: str) -> Choice:
    """The backend for these tensors: chosen, compiled and checked on first use, then remembered."""
    forced = _in_use.get() or envs.forced_backend()
    return _choose(device, dtype, streams, hidden, spec_key, forced, envs.batch_invariant())


def forget_choices() -> None:
    _choose.cache_clear()
