"""CANN's MhcPreSinkhorn and MhcPost, through `cann_ops_transformer`."""

from torch import Tensor

from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.errors import BackendMissing
from vllm_mhc.kernels.ascend.vendor import VendorBackend
from vllm_mhc.kernels.backend import Problem
from vllm_mhc.kernels.reference import Weights

_NO_GRADIENTS = False  # outFlag


class CannBackend(VendorBackend):
    name = "cann"
    package = namespace = "cann_ops_transformer"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        # The package's Python wrappers take the training path for any nn.Parameter, even under no_grad.
        self._pre, self._post = self.find_op("mhc_pre_sinkhorn"), self.find_op("mhc_post")
        if self.spec.delayed_pre and all(argument.name != "pre_mix" for argument in self._pre._schema.arguments):
            raise BackendMissing(f"delayed_pre needs a newer {self.package}, whose mhc_pre_sinkhorn takes pre_mix")

    def post(self, x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
        return self._post(x, h_res, h_out, h_post)

    def base_pre(self, x: Tensor, w: Weights, spec: MhcSpec, pre_mix: Tensor | None) -> list[Tensor]:
        n = self.problem.streams
        delayed = {} if pre_mix is None else {"pre_mix": pre_mix[None]}
        # Older releases refuse TND on A2 and A3, so the tokens are viewed as one sequence.
        h_in, h_post, flat_res, h_pre, *_ = self._pre(
            x[None], w.phi, w.alpha, w.bias, n, spec.num_iters, spec.hc_eps, spec.norm_eps, _NO_GRADIENTS, **delayed
        )
        results = [h_in[0], h_post[0], flat_res.view(-1, n, n)]
        return results if pre_mix is None else [*results, h_pre[0]]
