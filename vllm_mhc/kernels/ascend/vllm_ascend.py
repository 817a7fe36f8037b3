"""The HcPre and HcPost kernels that vllm-ascend builds for DeepSeek-V4."""

from torch import Tensor

from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.errors import BackendMissing
from vllm_mhc.kernels.ascend.vendor import VendorBackend
from vllm_mhc.kernels.backend import Problem
from vllm_mhc.kernels.reference import Weights


class VllmAscendBackend(VendorBackend):
    name = "vllm-ascend"
    package = "vllm_ascend"
    namespace = "_C_ascend"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._pre, self._post = self.find_op("npu_hc_pre_v2"), self.find_op("npu_hc_post")
        if self.spec.delayed_pre:
            self._delayed_pre = self.find_op("npu_hc_pre_v3")

    @classmethod
    def register_ops(cls) -> None:
        from vllm_ascend.utils import enable_custom_op

        if not enable_custom_op():
            raise BackendMissing("vllm-ascend's custom ops are not built, or are switched off on this chip")

    def post(self, x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
        # It takes only BSND, and the block's output before the streams.
        return self._post(h_out[None], x[None], h_post[None], h_res[None])[0]

    def base_pre(self, x: Tensor, w: Weights, spec: MhcSpec, pre_mix: Tensor | None) -> list[Tensor]:
        n, tensors = self.problem.streams, (x, w.phi, w.alpha, w.bias)
        numbers = {"hc_mult": n, "hc_sinkhorn_iters": spec.num_iters, "norm_eps": spec.norm_eps, "hc_eps": spec.hc_eps}
        if pre_mix is None:
            return list(self._pre(*tensors, **numbers))
        return list(self._delayed_pre(*tensors, pre_mix, **numbers))
