"""vLLM's production path on NVIDIA GPUs: TileLang kernels around DeepGEMM's projection, with the norm fused."""

import torch

from vllm_mhc.errors import BackendMissing, BackendRefused

NAME = "vllm"


def prepare(case, sample):
    problem, spec = case.problem, case.problem.spec
    if problem.device.type != "cuda" or problem.dtype != torch.bfloat16:
        raise BackendRefused("vLLM's TileLang kernels take bfloat16 on a GPU")

    from vllm.model_executor.kernels.mhc import tilelang
    from vllm.utils.deep_gemm import is_deep_gemm_supported

    if torch.cuda.get_device_capability(problem.device) >= (9, 0) and not is_deep_gemm_supported():
        raise BackendMissing("DeepGEMM is missing, so this would not be the path that vLLM serves with")

    update = (sample.h_out, sample.x, sample.h_post.unsqueeze(-1), sample.h_res)
    pre = (*sample.weights[:3], spec.norm_eps, spec.h_pre_eps, spec.hc_eps, spec.post_scale, spec.num_iters)
    norm = {"norm_weight": sample.weights.norm_weight, "norm_eps": spec.h_in_eps}
    head = (*sample.head_weights[:3], spec.norm_eps, spec.h_pre_eps)

    def in_our_order(*results):
        *x_next, h_post, h_res, h_in = results
        return [*x_next, h_in, h_post, h_res]

    return {
        "mhc_post_pre": lambda: in_our_order(*tilelang.mhc_fused_post_pre_tilelang(*update, *pre, **norm)),
        "mhc_pre": lambda: in_our_order(*tilelang.mhc_pre_tilelang(sample.x, *pre, **norm)),
        "mhc_post": lambda: [tilelang.mhc_post_tilelang(*update)],
        "mhc_head": lambda: [tilelang.hc_head_fused_kernel_tilelang(sample.x, *head)],
    }[case.op]
