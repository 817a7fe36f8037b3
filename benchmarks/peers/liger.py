"""Liger's Triton kernels, followed by torch's RMSNorm."""

import torch

from vllm_mhc.errors import BackendRefused

NAME = "liger"


def prepare(case, sample):
    problem, spec = case.problem, case.problem.spec
    if problem.device.type != "cuda" or case.op == "mhc_head" or problem.streams.bit_count() != 1:
        raise BackendRefused("Liger needs a GPU and 2, 4 or 8 streams, and has no head")

    from liger_kernel.ops.mhc import LigerMHCCoeffsFunction, LigerMHCPostResFunction, LigerMHCPreFunction

    phi, alpha, bias, gain = sample.weights
    # Liger holds phi transposed and in the streams' dtype, and applies h_res untransposed.
    weights = (phi.T.to(problem.dtype).contiguous(), bias, *(scale.clone() for scale in alpha))
    h_res = sample.h_res.mT.contiguous()
    options = (True, spec.num_iters, spec.norm_eps, spec.h_pre_eps, spec.hc_eps, spec.post_scale)

    def post():
        return LigerMHCPostResFunction.apply(sample.x, sample.h_out, sample.h_post, h_res)

    def pre(x):
        h_pre, *mixes = LigerMHCCoeffsFunction.apply(x, *weights, *options)
        h_in = LigerMHCPreFunction.apply(x, h_pre)
        return [torch.rms_norm(h_in.to(x.dtype), gain.shape, gain, spec.h_in_eps), *mixes]

    def post_pre():
        x_next = post().to(problem.dtype)
        return [x_next, *pre(x_next)]

    return {"mhc_post_pre": post_pre, "mhc_pre": lambda: pre(sample.x), "mhc_post": lambda: [post()]}[case.op]
