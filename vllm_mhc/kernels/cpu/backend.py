"""Allocates results and launches the kernel on torch's own OpenMP threads."""

import ctypes
import mmap
import platform
import threading

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from vllm_mhc.errors import BackendError
from vllm_mhc.kernels.backend import Backend, Problem
from vllm_mhc.kernels.cpu.job import BLOCK, POST_FIELDS, PRE_FIELDS, pack_call, plan
from vllm_mhc.kernels.cpu.seam import compile_kernel
from vllm_mhc.kernels.cpu.simd import FEATURES
from vllm_mhc.kernels.reference import Weights

_process = ctypes.CDLL(None)
_MIN_THREAD_ELEMENTS = 2048  # with less than this to do, a thread costs more to wake than it saves
_HUGE_PAGE_ELEMENTS = 2 << 20
_SPLIT_TOKENS = 16  # up to here, threads that share out phi beat threads that each read all of it
_NO_POST = (0,) * len(POST_FIELDS)
_NO_PRE = (0,) * len(PRE_FIELDS)
_FP32 = torch.float32


class _Caller(threading.local):
    """Each calling thread has its own scratch, as the kernel runs without the GIL."""

    threads = address = 0
    scratch: Tensor


def _empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    result = _empty_strided_cpu(shape, strides, dtype)  # Inductor's allocator, which skips the dispatcher
    # Faulting a large result in 4 KiB at a time takes longer than computing it. NumPy asks for huge pages too.
    if shape[0] * strides[0] >= _HUGE_PAGE_ELEMENTS and hasattr(mmap, "MADV_HUGEPAGE"):
        start = result.data_ptr() & -mmap.PAGESIZE
        _process.madvise(ctypes.c_void_p(start), ctypes.c_size_t(result.nbytes), mmap.MADV_HUGEPAGE)
    return result


def _prepare_post(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    tokens, n, hidden = x.shape
    x_next = _empty((tokens, n, hidden), (n * hidden, hidden, 1), x.dtype)
    return x_next, (h_res.data_ptr(), h_out.data_ptr(), h_post.data_ptr(), x_next.data_ptr())


class CpuBackend(Backend):
    name = "cpu"
    tolerance = 1e-4

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.device.type != "cpu":
            raise BackendError(f"it takes CPU tensors, not {problem.device}")
        if problem.dtype == torch.float16 and platform.machine() == "x86_64" and "+f16c" not in FEATURES:
            raise BackendError("float16 needs a processor with F16C")
        # GNU's, Intel's and LLVM's runtimes all have this entry point. Going through it instead of Numba's
        # parallel=True shares torch's threads, their count and their pinning, and saves microseconds a call.
        if not hasattr(_process, "GOMP_parallel"):
            raise BackendError("this build of torch has no OpenMP runtime")
        self._parallel = _process["GOMP_parallel"]
        self._parallel.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
        self._parallel.restype = None
        self._kernel = compile_kernel(str(problem.dtype).removeprefix("torch."), problem.streams).address
        self._options, self._chunks, self._scratch_floats = plan(problem.streams, problem.hidden, self.spec)
        self._rows = self.spec.num_logits(problem.streams)
        self._token_elements = problem.streams * problem.hidden
        self._caller = _Caller()

    @property
    def batch_invariant(self) -> bool:
        return True

    def check_tokens(self) -> tuple[int, ...]:
        return (1, BLOCK + 5)

    def _launch(self, x: Tensor, tokens: int, post: tuple[int, ...], pre: tuple[int, ...]) -> None:
        threads = min(torch.get_num_threads(), tokens * self._token_elements // _MIN_THREAD_ELEMENTS or 1)
        split_columns = tokens <= _SPLIT_TOKENS and pre is not _NO_PRE and min(tokens, threads) <= self._chunks
        threads = min(threads, self._chunks if split_columns else tokens)
        caller = self._caller
        if caller.threads < threads:
            caller.scratch = torch.zeros(threads, self._scratch_floats, dtype=torch.float32, device="cpu")
            caller.threads, caller.address = threads, caller.scratch.data_ptr()
        call = pack_call(x.data_ptr(), *post, *pre, caller.address, tokens, split_columns)
        self._parallel(self._kernel, call + self._options, threads, 0)

    def _pre(self, x: Tensor, post: tuple[int, ...], w: Weights, pre_mix: Tensor | None) -> list[Tensor]:
        phi, alpha, bias, gain = w
        tokens, n, hidden = x.shape
        h_in = _empty((tokens, hidden), (hidden, 1), x.dtype)
        h_post, h_res = _empty((tokens, n), (n, 1), _FP32), _empty((tokens, n, n), (n * n, n, 1), _FP32)
        results = [h_in, h_post, h_res]
        delayed = (0, 0)
        if pre_mix is not None:
            results.append(torch.empty_like(h_post))
            delayed = (pre_mix.data_ptr(), results[3].data_ptr())
        norm = (0, False) if gain is None else (gain.data_ptr(), gain.dtype is _FP32)
        pre = (self._rows, phi.data_ptr(), alpha.data_ptr(), bias.data_ptr(), h_in.data_ptr())
        self._launch(x, tokens, post, (*pre, h_post.data_ptr(), h_res.data_ptr(), *norm, *delayed))
        return results

    def post(self, x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
        x_next, post = _prepare_post(x, h_res, h_out, h_post)
        self._launch(x, x.shape[0], post, _NO_PRE)
        return x_next

    def pre(self, x: Tensor, w: Weights, pre_mix: Tensor | None) -> list[Tensor]:
        return self._pre(x, _NO_POST, w, pre_mix)

    def post_pre(
        self, x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor, w: Weights, pre_mix: Tensor | None
    ) -> list[Tensor]:
        x_next, post = _prepare_post(x, h_res, h_out, h_post)
        return [x_next, *self._pre(x, post, w, pre_mix)]

    def head(self, x: Tensor, w: Weights) -> Tensor:
        tokens, n, hidden = x.shape
        h_in = _empty((tokens, hidden), (hidden, 1), x.dtype)
        pre = (n, w.phi.data_ptr(), w.alpha.data_ptr(), w.bias.data_ptr(), h_in.data_ptr())
        self._launch(x, tokens, _NO_POST, pre + _NO_PRE[len(pre) :])
        return h_in
