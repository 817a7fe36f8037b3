"""mHC around a transformers decoder layer, on the public operators. Streams are `(B, S, n, D)`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vllm_mhc import ops
from vllm_mhc.configs.layout import MhcLayout


class _Fp32Module(nn.Module):
    """Holds `fn`, `base` and `scale` in fp32, whatever the model is cast to."""

    def __init__(self, layout: MhcLayout, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.spec = layout.spec
        self._names = tuple(shapes)
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.empty(shape, dtype=torch.float32)))

    def weights(self) -> tuple[Tensor, Tensor, Tensor]:
        """phi, alpha and bias."""
        fn, base, scale = (getattr(self, name).float() for name in self._names)  # FSDP casts without asking
        return fn, scale, base

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "_Fp32Module":
        def move_only(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(move_only, recurse)


class HyperConnection(_Fp32Module):
    def __init__(self, layout: MhcLayout, prefix: str) -> None:
        super().__init__(layout, {prefix + name: shape for name, shape in layout.site_shapes().items()})

    def forward(self, streams: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
        h_in, h_post, h_res = ops.mhc_pre_sinkhorn(streams, *self.weights(), spec=self.spec)[:3]
        h_out = block(h_in).to(streams.dtype)  # they differ under autocast
        return ops.mhc_post(streams, h_res, h_out, h_post, spec=self.spec)


class Exit(_Fp32Module):
    def __init__(self, layout: MhcLayout) -> None:
        super().__init__(layout, layout.head_shapes() if layout.spec.exit == "head" else {})

    def forward(self, streams: Tensor) -> Tensor:
        if self.spec.exit == "mean":
            return streams.mean(-2, dtype=torch.float32).to(streams.dtype)
        return ops.mhc_head(streams, *self.weights(), spec=self.spec)

    def before_norm(self, _norm: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """A forward pre-hook for the model's final norm."""
        return self(*inputs)


class MhcDecoderLayer:
    """Goes before a backbone's decoder layer class, and replaces its two residual additions."""

    input_layernorm: nn.Module
    self_attn: nn.Module
    post_attention_layernorm: nn.Module
    mlp: nn.Module

    def add_connections(self, layout: MhcLayout, prefix: str) -> None:
        self.streams = layout.streams
        self.attn_hc = HyperConnection(layout, prefix)
        self.ffn_hc = HyperConnection(layout, prefix)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        x = hidden_states
        if x.dim() == 3:  # the embeddings
            x = x.unsqueeze(-2).expand(-1, -1, self.streams, -1)
        x = self.attn_hc(x, lambda h: self.self_attn(hidden_states=self.input_layernorm(h), **kwargs)[0])
        return self.ffn_hc(x, lambda h: self.mlp(self.post_attention_layernorm(h)))
