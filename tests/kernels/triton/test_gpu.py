"""What only a GPU can show. benchmarks/gpu.sh runs these before it times anything."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.kernels.contract import Contract, PublicOps, assert_same_bits, per_token
from vllm_mhc import envs
from vllm_mhc.cli.bench import ACCELERATOR_HIDDEN
from vllm_mhc.kernels.backend import Problem
from vllm_mhc.kernels.check import make_sample, measure

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

EACH_LAUNCH = (1, 40, 130, 1031)


class TestContract(Contract):
    backend = "triton"
    device = "cuda"
    hidden = 1280
    batch_sizes = EACH_LAUNCH


@pytest.fixture(autouse=True)
def _force_triton(monkeypatch):
    monkeypatch.setenv(envs.BACKEND, "triton")


def public_ops(hidden=4096):
    return PublicOps(Problem(torch.device("cuda", 0), torch.bfloat16, 4, hidden))


def seam(public, sample):
    return public.post_pre(*sample[:4], sample.weights, None)


def rolled(sample, shift):
    return per_token(sample, lambda t: t.roll(shift, 0))


@pytest.mark.parametrize("hidden", ACCELERATOR_HIDDEN)
def test_real_sizes_are_accurate_and_fusing_changes_no_bit(hidden):
    public = public_ops(hidden)
    for tokens in EACH_LAUNCH:
        sample = make_sample(public.problem, tokens, seed=tokens)
        errors = measure(public, sample)
        assert max(errors.values()) <= 1, (tokens, errors)
        x_next = public.post(*sample[:4])
        assert_same_bits(seam(public, sample), [x_next, *public.pre(x_next, sample.weights, None)])


@pytest.mark.parametrize("tokens", EACH_LAUNCH)
def test_a_graph_of_chained_seams_follows_new_inputs(tokens):
    def chain(sample, between):
        for _ in range(6):
            x, h_in, h_post, h_res = seam(public, sample)
            between()
            sample = sample._replace(x=x, h_res=h_res, h_out=h_in, h_post=h_post)
        return sample[:4]

    public, graph = public_ops(), torch.cuda.CUDAGraph()
    static = make_sample(public.problem, tokens)
    with torch.cuda.graph(graph):
        got = chain(static, between=lambda: None)
    for seed in range(1, 6):
        new = make_sample(public.problem, tokens, seed)
        for target, source in zip([*static[:4], *static.weights], [*new[:4], *new.weights], strict=True):
            target.copy_(source)
        graph.replay()
        assert_same_bits(got, chain(new, between=torch.cuda.synchronize))


@pytest.mark.parametrize("tokens", [40, 4099])
def test_concurrent_streams_never_see_stale_memory(tokens):
    """Each call's tokens are in another order, so whatever a race finds in recycled memory is wrong."""
    public = public_ops()
    sample = make_sample(public.problem, tokens)
    want = seam(public, sample)
    streams, mismatches = [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.synchronize()
    for shift in range(600):
        with torch.cuda.stream(streams[shift % 3]):
            got = seam(public, rolled(sample, shift))
            mismatches += [(ours != first.roll(shift, 0)).sum() for ours, first in zip(got, want, strict=True)]
    torch.cuda.synchronize()
    assert not torch.stack(mismatches).any()


def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    public = public_ops()
    small = make_sample(public.problem, 1031)
    large = per_token(small, lambda t: torch.cat([t] * 129))
    assert large.x[:-1031].numel() > 2**31
    for run in (lambda s: seam(public, s), lambda s: [public.post(*s[:4]), public.head(s.x, s.head_weights)]):
        assert_same_bits([result[-1031:] for result in run(large)], run(small))


SANITIZED = f"""
import torch
from tests.kernels.triton.test_gpu import make_sample, public_ops
for hidden in (520, 1024):
    public = public_ops(hidden)
    for tokens in {EACH_LAUNCH}:
        public.everything(make_sample(public.problem, tokens))
torch.cuda.synchronize()
"""


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit's compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "initcheck", "racecheck", "synccheck"])
def test_compute_sanitizer(tool, pytestconfig):
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", sys.executable, "-c", SANITIZED]
    # Without torch's cache each tensor is an allocation of its own, so that an overrun shows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-8000:]
