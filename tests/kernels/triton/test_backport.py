"""What backport.py adds to Triton 3.2. Its interpreter runs none of that, so the IR itself is compared."""

import re

import pytest
import triton
import triton.language as tl

from vllm_mhc.kernels.triton.compat import IS_3_2, checked_cache

if not IS_3_2:
    pytest.skip("needs triton-ascend 3.2", allow_module_level=True)

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.cache import FileCacheManager, get_cache_manager

from vllm_mhc.kernels.triton import backport
from vllm_mhc.kernels.triton.cache import CheckedCache
from vllm_mhc.kernels.triton.constants import MixTiling
from vllm_mhc.kernels.triton.primitives import padded


@triton.jit
def _load_all(x, S: tl.constexpr):
    values = ()
    for i in tl.static_range(S.streams):
        x += i  # the caller's stays as it is
        values += (tl.load(x + tl.arange(0, min(padded(S.mix_group), 16))),)
    return values


@triton.jit
def _weigh(values, total):
    for _ in range(3):
        total = total * values[0] - values[1]
    return total


@triton.jit
def with_tuples(x, S: tl.constexpr):
    values = _load_all(x, S)
    total = values[1]
    for _ in range(5):
        total += _weigh(values, values[0])
    tl.store(x + tl.arange(0, 8), total)


@triton.jit
def written_out(x, S: tl.constexpr):
    first = x + 0
    a = tl.load(first + tl.arange(0, 8))
    b = tl.load(first + 1 + tl.arange(0, 8))
    total = b
    for _ in range(5):
        inner = a
        for _step in range(3):
            inner = inner * a - b
        total += inner
    tl.store(x + tl.arange(0, 8), total)


@triton.jit
def _returns_early(x, S: tl.constexpr):
    if S.npu:
        return x
    return x + 1


@triton.jit
def with_an_early_return(x, S: tl.constexpr):
    tl.store(_returns_early(x, S), 0.0)


def ir_of(kernel):
    backend, context, stages = make_backend(GPUTarget("npu", "Ascend910B3", 0)), ir.context(), {}
    ir.load_dialects(context)
    options = backend.parse_options({})
    backend.add_stages(stages, options)
    source = ASTSource(kernel, {"x": "*fp32"}, {"S": MixTiling(streams=2, mix_group=5)})
    module = stages["ttir"](source.make_ir(options, backend.get_codegen_implementation(), {}, context), {})
    return re.sub(r"@\w+|#loc.*\n| loc\(.*?\)", "", str(module))


@pytest.fixture
def as_ours(monkeypatch):
    monkeypatch.setattr(backport, "_is_ours", lambda function: function.__module__ == __name__)


def test_tuples_give_the_ir_of_the_kernel_written_out(request):
    want = ir_of(written_out)
    request.getfixturevalue("as_ours")
    assert ir_of(with_tuples) == want


def test_an_early_return_is_refused(as_ours):
    with pytest.raises(triton.CompilationError, match="only a function's last statement may return"):
        ir_of(with_an_early_return)


def test_other_people_s_kernels_are_left_alone():
    with pytest.raises(triton.CompilationError):
        ir_of(with_tuples)


@pytest.mark.parametrize(("chosen", "used"), [(False, CheckedCache), (True, FileCacheManager)])
def test_the_checked_cache_is_ours_alone_and_yields_to_the_user_s(monkeypatch, tmp_path, chosen, used):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    if chosen:
        monkeypatch.setenv("TRITON_CACHE_MANAGER", "triton.runtime.cache:FileCacheManager")
    with checked_cache():
        assert type(get_cache_manager("00")) is used
    assert type(get_cache_manager("00")) is FileCacheManager
