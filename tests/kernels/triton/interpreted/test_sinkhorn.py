import pytest
import torch

from tests.kernels.contract import UNGUARDED
from vllm_mhc.configs.spec import MhcSpec
from vllm_mhc.kernels import reference
from vllm_mhc.kernels.backend import Problem
from vllm_mhc.kernels.reference import Weights
from vllm_mhc.kernels.triton.sinkhorn import Sinkhorn


@pytest.mark.parametrize(("n", "spec"), [(4, UNGUARDED["xing"]), (6, MhcSpec(num_iters=3, hc_eps=0.01))])
def test_both_forms_are_exact_at_sharp_logits(n, spec):
    generator, tokens = torch.Generator().manual_seed(0), 37
    projection, bias = (torch.randn(*lead, n * n + 2 * n, generator=generator) for lead in ((tokens,), ()))
    inv_rms, w = 0.5 + torch.rand(tokens, 1, generator=generator), Weights(None, torch.tensor([1, 2, 15.0]), bias)
    exact = Weights(None, w.alpha.double(), w.bias.double())
    want = reference.sinkhorn_steps(projection.double() * inv_rms, exact, n, spec)[-1][1].float()

    sinkhorn = Sinkhorn(Problem(torch.device("cpu"), torch.bfloat16, n, 128, spec))
    sinkhorn._cores = 2  # as on an NPU, a program takes several turns
    logits = reference.res_logits(projection * inv_rms, w, n)
    for got in (sinkhorn.of_projection(projection, inv_rms, w), sinkhorn.of_logits(logits)):
        torch.testing.assert_close(got, want if spec.transpose_res else want.mT, atol=2e-5, rtol=0)
