"""Allocates results and launches the kernel on torch's own OpenMP threads."""

import ctypes
import mmap
import platform
import threading

import torch
from torch import Tensor, empty_like

from vllm_mhc.errors import BackendMissing, BackendRefused
from vllm_mhc.kernels.backend import Backend, Problem
from vllm_mhc.kernels.cpu.job import BLOCK, POST_FIELDS, PRE_FIELDS, pack_call, plan
from vllm_mhc.kernels.cpu.seam import compile_kernel
from vllm_mhc.kernels.cpu.simd import FEATURES
from vllm_mhc.kernels.reference import Weights
from vllm_mhc.kernels.validation import refuse_freed

_process = ctypes.CDLL(None)
_MIN_THREAD_ELEMENTS = 2048  # with less than this to do, a thread costs more to wake than it saves
_HUGE_PAGE_ELEMENTS = 2 << 20
_SPLIT_TOKENS = 16  # up to here, threads that share out phi beat threads that each read all of it
_NO_POST, _NO_PRE = (None,) * len(POST_FIELDS), (None,) * len(PRE_FIELDS)
_X_NEXT, _GAIN, _H_IN = POST_FIELDS.index("x_next"), PRE_FIELDS.index("gain"), PRE_FIELDS.index("h_in")
_FP32 = torch.float32

_Tensors = tuple[Tensor | None, ...]


class _Caller(threading.local):
    """Each calling thread has its own scratch, as the kernel runs without the GIL."""

    threads = address = 0
    scratch: Tensor


def _ask_for_huge_pages(*results: Tensor | None) -> None:
    """Faulting a large result in 4 KiB at a time takes longer than computing it. NumPy asks for huge pages too."""
    for result in results:
        if result is not None and result.numel() >= _HUGE_PAGE_ELEMENTS and hasattr(mmap, "MADV_HUGEPAGE"):
            start = result.data_ptr() & -mmap.PAGESIZE
            _process.madvise(ctypes.c_void_p(start), ctypes.c_size_t(result.nbytes), mmap.MADV_HUGEPAGE)


class CpuBackend(Backend):
    name = "cpu"
    tolerance = 1e-4
    takes_bsnd = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.device.type != "cpu":
            raise BackendRefused(f"it takes CPU tensors, not {problem.device}")
        if problem.dtype == torch.float16 and platform.machine() == "x86_64" and "+f16c" not in FEATURES:
            raise BackendRefused("float16 needs a processor with F16C")
        # GNU's, Intel's and LLVM's runtimes all have this entry point. Going through it instead of Numba's
        # parallel=True shares torch's threads, their count and their pinning, and saves microseconds a call.
        if not hasattr(_process, "GOMP_parallel"):
            raise BackendMissing("this build of torch has no OpenMP runtime")
        self._parallel = _process["GOMP_parallel"]
        self._parallel.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
        self._parallel.restype = None
        self._kernel = compile_kernel(str(problem.dtype).removeprefix("torch."), problem.streams).address
        self._alone = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self._kernel)  # spares making a team of one
        self._options, self._chunks, self._scratch_floats = plan(problem.streams, problem.hidden, self.spec)
        self._rows = self.spec.num_logits(problem.streams)
        self._token_elements = problem.streams * problem.hidden
        self._caller = _Caller()

    @property
    def batch_invariant(self) -> bool:
        return True

    def check_tokens(self) -> tuple[int, ...]:
        return (1, BLOCK + 5)

    def _launch(self, x: Tensor, post: _Tensors, pre: _Tensors, rows: int) -> None:
        """`post` and `pre` hold the tensors of job.POST_FIELDS and job.PRE_FIELDS; phi has `rows` rows."""
        addresses = [0 if t is None else t.data_ptr() or refuse_freed() for t in (x, *post, *pre)]
        elements = x.numel()
        tokens, threads = elements // self._token_elements, elements // _MIN_THREAD_ELEMENTS or 1
        split_columns = False
        if threads > 1:
            threads = min(threads, torch.get_num_threads())
            split_columns = tokens <= _SPLIT_TOKENS and rows > 0 and min(tokens, threads) <= self._chunks
            threads = min(threads, self._chunks if split_columns else tokens)
        if elements >= _HUGE_PAGE_ELEMENTS:
            _ask_for_huge_pages(post[_X_NEXT], pre[_H_IN])
        caller = self._caller
        if caller.threads < threads:
            caller.scratch = torch.zeros(threads, self._scratch_floats, dtype=torch.float32, device="cpu")
            caller.threads, caller.address = threads, caller.scratch.data_ptr()
        gain = pre[_GAIN]
        gain_is_fp32 = gain is not None and gain.dtype is _FP32
        job = pack_call(*addresses, caller.address, tokens, rows, gain_is_fp32, split_columns) + self._options
        if threads == 1:
            self._alone(job)
        else:
            self._parallel(self._kernel, job, threads, 0)

    def post(self, x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
        x_next = empty_like(x)
        self._launch(x, (h_res, h_out, h_post, x_next), _NO_PRE, 0)
        return x_next

    def pre(self, x: Tensor, w: Weights, pre_mix: Tensor | None) -> list[Tensor]:
        *lead, n, hidden = x.shape
        results = [x.new_empty(*lead, hidden), w.phi.new_empty(*lead, n), w.phi.new_empty(*lead, n, n)]
        h_pre = None if pre_mix is None else empty_like(pre_mix)
        self._launch(x, _NO_POST, (*w, pre_mix, *results, h_pre), self._rows)
        return results if h_pre is None else [*results, h_pre]

    def post_pre(
        self, x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor, w: Weights, pre_mix: Tensor | None
    ) -> list[Tensor]:
        x_next, h_in, next_post, next_res = empty_like(x), empty_like(h_out), empty_like(h_post), empty_like(h_res)
        h_pre = None if pre_mix is None else empty_like(pre_mix)
        self._launch(x, (h_res, h_out, h_post, x_next), (*w, pre_mix, h_in, next_post, next_res, h_pre), self._rows)
        return [x_next, h_in, next_post, next_res] if h_pre is None else [x_next, h_in, next_post, next_res, h_pre]

    def head(self, x: Tensor, w: Weights) -> Tensor:
        *lead, n, hidden = x.shape
        h_in = x.new_empty(*lead, hidden)
        self._launch(x, _NO_POST, (*w, None, h_in, None, None, None), n)
        return h_in
