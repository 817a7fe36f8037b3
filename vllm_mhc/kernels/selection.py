"""Choose the first backend that is present, covers the problem and passes the start-up check."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pkgutil import resolve_name

import torch

from vllm_mhc import envs
from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.errors import BackendError
from vllm_mhc.kernels import shortcut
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


def settings() -> tuple[str | None, bool]:
    return _in_use.get() or envs.forced_backend(), envs.batch_invariant()


def checked_backend(name: str, problem: Problem) -> Backend:
    """Build one backend and hold it against the reference. Raises BackendError with the reason."""
    try:
        with torch.no_grad():
            backend: Backend = resolve_name(BACKENDS[name])(problem)
            verify(backend)
    except BackendError:
        raise
    except Exception as error:  # vendor libraries and compilers fail with any type
        raise BackendError(f"{type(error).__name__}: {error}") from error
    return backend


def _is_capturing(device: torch.device) -> bool:
    return device.type in ("cuda", "npu") and getattr(torch, device.type).is_current_stream_capturing()


def _forced(name: str, problem: Problem) -> Backend:
    if name not in BACKENDS:
        raise BackendError(f"{envs.BACKEND} is {name!r}; expected one of {', '.join(BACKENDS)}")
    try:
        return checked_backend(name, problem)
    except BackendError as error:
        raise BackendError(f"{envs.BACKEND}={name} cannot be used for {problem}: {error}") from error


def _best(problem: Problem) -> Backend:
    for name in PREFERENCE.get(problem.device.type, ()):
        try:
            return checked_backend(name, problem)
        except BackendError as error:
            logger.warning("Skipping mHC backend %s: %s", name, error)
    return checked_backend(ReferenceBackend.name, problem)


@cache
def _choose(_environment: object, device: torch.device, dtype: torch.dtype, n: int, hidden: int, key: str) -> Backend:
    problem = Problem(device, dtype, n, hidden, MhcSpec.from_key(key), envs.batch_invariant())
    forced = settings()[0]
    if _is_capturing(device):
        raise BackendError(f"call vllm_mhc.ops.warm_up for {problem} before capturing a graph")
    backend = _forced(forced, problem) if forced else _best(problem)
    if isinstance(backend, ReferenceBackend):
        hint = f" {envs.BACKEND}=triton tries our own fused kernels." if device.type == "npu" else ""
        logger.warning("Using mHC backend reference (%s), which is unfused and slow.%s", problem, hint)
    else:
        logger.info("Using mHC backend %s (%s)", backend.name, problem)
    return backend


def select(device: torch.device, dtype: torch.dtype, streams: int, hidden: int, spec_key: str) -> Backend:
    """The backend for these tensors: chosen, compiled and checked on first use, then remembered."""
    return _choose(settings(), device, dtype, streams, hidden, spec_key)


def forget_choices() -> None:
    _choose.cache_clear()
    shortcut.forget()
