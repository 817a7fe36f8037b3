"""torch_npu's mHC ops. Sinkhorn is a launch of its own here, and exists only on Ascend 950."""

from torch import Tensor

from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.kernels.ascend.vendor import VendorBackend
from vllm_mhc.kernels.backend import Problem
from vllm_mhc.kernels.reference import Weights


class TorchNpuBackend(VendorBackend):
    name = "torch-npu"
    package = "torch_npu"
    namespace = "npu"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._pre, self._sinkhorn, self._post = map(self.find_op, ("npu_mhc_pre", "npu_mhc_sinkhorn", "npu_mhc_post"))

    def post(self, x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
        return self._post(x, h_res, h_out, h_post)

    def base_pre(self, x: Tensor, w: Weights, spec: MhcSpec, pre_mix: Tensor | None) -> list[Tensor]:
        h_in, h_post, logits, *_ = self._pre(x, w.phi, w.alpha, w.bias, norm_eps=spec.norm_eps, hc_eps=spec.h_pre_eps)
        if spec.res_clamp is not None:
            logits = logits.clamp(*spec.res_clamp)
        return [h_in, h_post, self._sinkhorn(logits, eps=spec.hc_eps, num_iters=spec.num_iters)[0]]
