"""The order of the backends, and what a user is told when one cannot serve."""

import re
from pathlib import Path

import pytest
import torch

from tests.ascend import vendor_stand_ins
from tests.ascend.recorded_graph import RecordedGraph, capture
from tests.ascend.vendor_stand_ins import BODIES
from vllm_mhc import envs, ops
from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.errors import BackendCrashed, BackendMissing, BackendRefused, BackendWrong
from vllm_mhc.kernels.ascend import limits
from vllm_mhc.kernels.backend import Problem
from vllm_mhc.kernels.check import make_sample

BACKENDS = ("cann", "vllm-ascend", "torch-npu")


def start(streams=4, hidden=128, dtype=torch.bfloat16, **options):
    return ops.warm_up(streams, hidden, dtype, "cpu", MhcSpec(**options))


@pytest.fixture
def assert_refused(mhc_log, monkeypatch):
    def check(backend, reason, instead, kind=BackendRefused, **problem):
        assert start(**problem) == instead
        assert re.search(f"Skipping mHC backend {backend}: .*{reason}", mhc_log.text)
        assert f"Using mHC backend {instead} " in mhc_log.text
        monkeypatch.setenv(envs.BACKEND, backend)
        with pytest.raises(kind, match=f"VLLM_MHC_BACKEND={backend} cannot be used .*{reason}"):
            start(**problem)

    return check


@pytest.mark.parametrize(
    ("chip", "cann", "problem", "chosen"),
    [
        ("A2", "older", {}, "cann"),
        ("A3", "newer", {"delayed_pre": True}, "cann"),
        ("950", "older", {"hidden": 4096}, "cann"),
        ("A2", None, {}, "vllm-ascend"),
        ("A2", "newer", {"num_iters": 10}, "vllm-ascend"),
        ("950", None, {"dtype": torch.float16}, "torch-npu"),
        ("950", "newer", {"hidden": 576}, "torch-npu"),
        ("950", "newer", {"streams": 6}, "torch-npu"),
        ("A2", "newer", {"dtype": torch.float32}, "reference"),
    ],
    ids=str,
)
def test_the_first_backend_that_covers_the_problem_is_used(as_npu, chip, cann, problem, chosen):
    as_npu(chip, cann)
    assert start(**problem) == chosen


def test_a_missing_package(as_npu, assert_refused):
    as_npu("A2", cann=None)
    assert_refused("cann", "cannot import cann_ops_transformer", instead="vllm-ascend", kind=BackendMissing)


@pytest.mark.parametrize(
    ("backend", "namespace", "op", "problem"),
    [
        ("vllm-ascend", "_C_ascend", "npu_hc_pre_v3", {"delayed_pre": True}),
        ("torch-npu", "npu", "npu_mhc_sinkhorn", {"streams": 6}),
    ],
)
def test_a_missing_op(as_npu, assert_refused, monkeypatch, backend, namespace, op, problem):
    as_npu("950")
    monkeypatch.setattr(getattr(torch.ops, namespace), op, None)
    assert_refused(backend, f"has no op {namespace}::{op}", instead="reference", kind=BackendMissing, **problem)


def test_a_kernel_that_this_cann_lacks(as_npu, assert_refused, monkeypatch):
    as_npu("A2")
    body, _ = BODIES["_C_ascend::npu_hc_post"]
    monkeypatch.setitem(BODIES, "_C_ascend::npu_hc_post", (body, "let the real error through"))
    assert_refused("vllm-ascend", "aclnnHcPost .* not in libopapi.so", instead="reference", kind=BackendCrashed)


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_streams(as_npu, assert_refused, backend):
    as_npu("950", "newer")
    assert_refused(backend, "n = 2, but its ops need 4", instead="reference", streams=2)


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        ("cann", "D = 576, but its ops need a multiple of 128"),
        ("vllm-ascend", "D = 576, but its ops need a multiple of 128"),
        ("torch-npu", "chip = A2, but its ops need 950"),
    ],
)
def test_an_unaligned_width(as_npu, assert_refused, backend, reason):
    as_npu("A2", "newer")
    assert_refused(backend, reason, instead="reference", hidden=576)


def test_older_cann_takes_few_widths_on_950(as_npu, assert_refused):
    as_npu("950", "older")
    assert_refused("cann", "stand-in refuses: D", instead="vllm-ascend", kind=BackendCrashed, hidden=1024)


def test_older_cann_has_no_delayed_mix(as_npu, assert_refused):
    as_npu("A2", "older")
    assert_refused(
        "cann", "needs a newer cann_ops_transformer", instead="vllm-ascend", kind=BackendMissing, delayed_pre=True
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("part", "fault"),
    [
        ("post", lambda post: lambda x, h_res, *rest: post(x, h_res.mT, *rest)),
        ("sinkhorn", lambda sinkhorn: lambda logits, eps, _iterations: sinkhorn(logits, eps, 2)),
    ],
    ids=["untransposed", "too_few_iterations"],
)
def test_wrong_numbers(as_npu, assert_refused, monkeypatch, backend, part, fault):
    as_npu("950", "newer")
    monkeypatch.setattr(vendor_stand_ins, part, fault(getattr(vendor_stand_ins, part)))
    assert_refused(backend, "disagrees with the reference", instead="reference", kind=BackendWrong)


@pytest.mark.parametrize(
    ("backend", "launches"),
    [
        ("cann", ["cann_ops_transformer::mhc_post", "cann_ops_transformer::mhc_pre_sinkhorn"]),
        ("vllm-ascend", ["_C_ascend::npu_hc_post", "_C_ascend::npu_hc_pre_v2"]),
        ("torch-npu", ["npu::npu_mhc_post", "npu::npu_mhc_pre", "npu::npu_mhc_sinkhorn"]),
    ],
)
def test_a_seam_is_the_vendor_s_launches_and_no_copy(as_npu, monkeypatch, backend, launches):
    as_npu("950" if backend == "torch-npu" else "A2", "older")
    monkeypatch.setenv(envs.BACKEND, backend)
    start()
    sample = make_sample(Problem(torch.device("cpu"), torch.bfloat16, 4, 128), tokens=5)
    *weights, gain = map(torch.nn.Parameter, sample.weights)
    with torch.no_grad(), capture(graph := RecordedGraph()):
        ops.mhc_post_pre(*sample[:4], *weights, norm_weight=gain)
    assert graph.launches == [*launches, "npu::npu_rms_norm"]


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        ("Ascend910B3", "A2"),
        ("Ascend910B4-1", "A2"),
        ("Ascend910_9382", "A3"),
        ("Ascend950PR_9579", "950"),
        ("Ascend310P3", "310"),
        ("Ascend910B", "910A"),
        ("Ascend960", None),
    ],
)
def test_chip_names(vendor_ops, monkeypatch, name, chip):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda _device: name)
    assert limits.chip_of(torch.device("npu", 0)) == chip


def test_the_manual_shows_the_limits():
    rows = [
        [f"`{name}`", *entry.describe().values(), ", ".join(f"`{option}`" for option in entry.options)]
        for name, entry in limits.LIMITS.items()
    ]
    manual = (Path(__file__).parents[2] / "docs" / "ascend.md").read_text()
    assert "---|\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows) + "\n" in manual
    assert ", ".join(f"`{option}`" for option in limits.SHARED_OPTIONS) in " ".join(manual.split())
