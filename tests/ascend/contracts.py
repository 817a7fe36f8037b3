"""The contract suite for each Ascend backend. The limits are spelled out again, so that a slip in the table shows."""

import pytest
import torch

from tests.kernels.contract import Contract
from vllm_mhc.configs.spec import MhcSpec


class VendorContract(Contract):
    dtypes = (torch.bfloat16, torch.float16)
    stream_counts = (4,)
    alignment = 128
    lacks = ()

    def covers(self, problem):
        return (
            problem.dtype in self.dtypes
            and problem.streams in self.stream_counts
            and problem.hidden % self.alignment == 0
            and not set(problem.spec.changes()) & set(self.lacks)
            and not problem.batch_invariant
        )

    def test_identity_mix_needs_none_of_sinkhorn_s_options(self):
        unused = {"num_iters": 3, "sinkhorn_start": "exp", "res_clamp": (-1, 1), "transpose_res": False}
        spec = MhcSpec(mix="identity", hc_eps=0.3, pre_eps=0.05, post_eps=0.1, post_scale=1.0, **unused)
        self.covers = lambda _problem: True
        self.assert_accurate_or_refused(self.problem(spec=spec), self.tokens)

    @pytest.mark.parametrize("hidden", [1024, 7168])
    def test_released_widths(self, hidden):
        self.assert_accurate_or_refused(self.problem(hidden=hidden), 64)


class CannContract(VendorContract):
    backend = "cann"


class VllmAscendContract(VendorContract):
    backend = "vllm-ascend"
    dtypes = (torch.bfloat16,)
    lacks = ("sinkhorn_start", "pre_eps", "res_clamp")


class TorchNpuContract(VendorContract):
    backend = "torch-npu"
    stream_counts = (4, 6, 8)
    alignment = 16
    lacks = ("delayed_pre",)
