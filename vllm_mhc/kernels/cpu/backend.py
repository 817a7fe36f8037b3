"""Allocates results and launches the kernel on torch's own OpenMP threads."""

import ctypes
import mmap
import platform
import threading

import torch
from torch import Tensor

from vllm_mhc.errors import BackendError
from vllm_mhc.kernels.backend import Backend, Problem
from vllm_mhc.kernels.cpu.job import BLOCK, pack_call, plan
from vllm_mhc.kernels.cpu.seam import compile_kernel
from vllm_mhc.kernels.cpu.simd import FEATURES
from vllm_mhc.kernels.reference import Weights

_process = ctypes.CDLL(None)
_MIN_THREAD_ELEMENTS = 2048  # with less than this to do, a thread costs more to wake than it saves
_HUGE_PAGE_BYTES = 32 << 20  # from this size glibc maps fresh pages for every allocation
_NO_POST = (0, 0, 0, 0)
_NO_PRE = (0,) * 9


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """Faulting a large result in 4 KiB at a time takes longer than computing it. NumPy does the same."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = tensor.data_ptr() & -mmap.PAGESIZE
        _process.madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)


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
        self._caller = threading.local()

    @property
    def batch_invariant(self) -> bool:
        return True

    def check_tokens(self) -> tuple[int, ...]:
        return (1, 2 * BLOCK + 5)

    def _scratch(self, threads: int) -> int:
        caller = self._caller
        if getattr(caller, "threads", 0) < threads:
            caller.scratch = torch.zeros(threads, self._scratch_floats, dtype=torch.float32, device="cpu")
            caller.threads, caller.address = threads, caller.scratch.data_ptr()
        return caller.address

    def _launch(self, x: Tensor, post: tuple[int, ...], pre: tuple[int, ...], rows: int, fp32_gain: bool) -> None:
        tokens = x.shape[0]
        threads = min(torch.get_num_threads(), tokens * self._token_elements // _MIN_THREAD_ELEMENTS or 1)
        split_columns = rows > 0 and tokens <= BLOCK and min(tokens, threads) <= self._chunks
        threads = min(threads, self._chunks if split_columns else tokens)
        call = pack_call(x.data_ptr(), *post, *pre, self._scratch(threads), tokens, rows, fp32_gain, split_columns)
        self._parallel(self._kernel, call + self._options, threads, 0)

    @staticmethod
    def _post_arguments(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        x_next = torch.empty_like(x)
        if x_next.nbytes >= _HUGE_PAGE_BYTES:
            _ask_for_huge_pages(x_next)
        return x_next, (h_res.data_ptr(), h_out.data_ptr(), h_post.data_ptr(), x_next.data_ptr())

    def _new_h_in(self, x: Tensor) -> Tensor:
        h_in = x.new_empty(x.shape[0], self.problem.hidden)
        if h_in.nbytes >= _HUGE_PAGE_BYTES:
            _ask_for_huge_pages(h_in)
        return h_in

    def _pre(self, x: Tensor, post: tuple[int, ...], w: Weights, pre_mix: Tensor | None) -> list[Tensor]:
        phi, alpha, bias, gain = w
        tokens, n, _ = x.shape
        results = h_in, h_post, h_res = [self._new_h_in(x), phi.new_empty(tokens, n), phi.new_empty(tokens, n, n)]
        mix_in = mix_out = 0
        if pre_mix is not None:
            results.append(torch.empty_like(h_post))
            mix_in, mix_out = pre_mix.data_ptr(), results[3].data_ptr()
        inputs = (phi.data_ptr(), alpha.data_ptr(), bias.data_ptr(), 0 if gain is None else gain.data_ptr(), mix_in)
        outputs = (h_in.data_ptr(), h_post.data_ptr(), h_res.data_ptr(), mix_out)
        self._launch(x, post, inputs + outputs, self._rows, gain is not None and gain.dtype is torch.float32)
        return results

    def post(self, x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
        x_next, post = self._post_arguments(x, h_res, h_out, h_post)
        self._launch(x, post, _NO_PRE, 0, False)
        return x_next

    def pre(self, x: Tensor, w: Weights, pre_mix: Tensor | None) -> list[Tensor]:
        return self._pre(x, _NO_POST, w, pre_mix)

    def post_pre(
        self, x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor, w: Weights, pre_mix: Tensor | None
    ) -> list[Tensor]:
        x_next, post = self._post_arguments(x, h_res, h_out, h_post)
        return [x_next, *self._pre(x, post, w, pre_mix)]

    def head(self, x: Tensor, w: Weights) -> Tensor:
        h_in = self._new_h_in(x)
        pre = (w.phi.data_ptr(), w.alpha.data_ptr(), w.bias.data_ptr(), 0, 0, h_in.data_ptr(), 0, 0, 0)
        self._launch(x, _NO_POST, pre, self.problem.streams, False)
        return h_in
