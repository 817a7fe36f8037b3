"""The mHC modules of a vLLM model: a hyper-connection before each block, and the learned exit."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vllm_mhc import ops
from vllm_mhc.configs.layout import MhcLayout


class Update(NamedTuple):
    """A block's output with its mixes, waiting for the next seam to add it to the streams."""

    h_res: Tensor
    h_out: Tensor
    h_post: Tensor


class _Fp32Weights(nn.Module):
    # On a reload vLLM would rebuild the module from scratch, leaving garbage in any tensor that is not sent.
    _skip_layerwise_reload = True

    def __init__(self, layout: MhcLayout, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.spec = layout.spec
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape, dtype=torch.float32), requires_grad=False))


class HyperConnection(_Fp32Weights):
    fn: nn.Parameter
    base: nn.Parameter
    scale: nn.Parameter

    def __init__(self, layout: MhcLayout) -> None:
        super().__init__(layout, layout.site_shapes())

    def forward(self, x: Tensor, update: Update | None, norm: nn.Module) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The streams after `update`, then the next block's input, normalised by `norm`, and its two mixes."""
        weights, gain = (self.fn, self.scale, self.base), norm.weight
        assert isinstance(gain, Tensor)
        if update is None:
            h_in, h_post, h_res = ops.mhc_pre_sinkhorn(x, *weights, norm_weight=gain, spec=self.spec)[:3]
        else:
            x, h_in, h_post, h_res = ops.mhc_post_pre(x, *update, *weights, norm_weight=gain, spec=self.spec)[:4]
        # vllm-ascend's RMSNorm has a bias in some quantised checkpoints.
        if (bias := getattr(norm, "bias", None)) is not None:
            h_in = h_in + bias
        return x, h_in, h_post, h_res


class HyperHead(_Fp32Weights):
    hc_fn: nn.Parameter
    hc_base: nn.Parameter
    hc_scale: nn.Parameter

    def __init__(self, layout: MhcLayout) -> None:
        super().__init__(layout, layout.head_shapes())

    def forward(self, x: Tensor) -> Tensor:
        return ops.mhc_head(x, self.hc_fn, self.hc_scale, self.hc_base, spec=self.spec)
