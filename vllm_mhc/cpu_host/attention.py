"""vLLM attention backends, ordinary and multi-head latent (MLA), over `paged`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MLAAttentionImpl,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from vllm_mhc.cpu_host.limits import refuse
from vllm_mhc.cpu_host.paged import PagedBatch, attend, write_cache


@dataclass
class Metadata:
    batch: PagedBatch
    # vLLM's MLA layer reads the rest. Calling every token a decode sends it down the path that attends to
    # the cached latents directly, which is right for prefill too.
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    decode: bool = True


class MetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        step = common_attn_metadata
        batch = PagedBatch(
            step.query_start_loc.tolist(),
            step.seq_lens[: step.num_reqs].tolist(),
            step.block_table_tensor,
            self.kv_cache_spec.block_size,
        )
        return Metadata(batch, step.num_actual_tokens, step.num_actual_tokens, step.num_reqs)


class Attention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **options: Any,
    ) -> None:
        refuse(
            {
                "ALiBi": alibi_slopes is not None,
                "attention sinks": sinks is not None,
                "encoder attention": attn_type != AttentionType.DECODER,
                **{f"the attention option {name}": value is not None for name, value in options.items()},
            }
        )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.sliding_window, self.kv_cache_dtype = scale, sliding_window, kv_cache_dtype
        self.softcap = logits_soft_cap

    def do_kv_cache_update(
        self, layer: torch.nn.Module, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        write_cache(self._rows(kv_cache), slot_mapping, torch.cat((key, value), -1))

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        **_output_scales: None,
    ) -> Tensor:
        if attn_metadata is None:  # warming up, before there is a cache
            return output.zero_()
        tiles = attn_metadata.batch.tiles(self.sliding_window)
        attend(query, self._rows(kv_cache), tiles, self.scale, output, self.softcap)
        return output

    @staticmethod
    def _rows(kv_cache: Tensor) -> Tensor:
        _blocks, heads, _block_size, width = kv_cache.shape
        return kv_cache.transpose(1, 2).view(-1, heads, width)


class LatentAttention(MLAAttentionImpl):
    """One cached head, a latent followed by its rotary part, is the key; the latent alone is the value."""

    def __init__(
        self, num_heads: int, head_size: int, scale: float, sliding_window: int | None, kv_lora_rank: int, **_: Any
    ) -> None:
        self.num_heads, self.head_size, self.kv_lora_rank = num_heads, head_size, kv_lora_rank
        self.scale, self.sliding_window = scale, sliding_window

    def do_kv_cache_update(
        self, latent: Tensor, rotary: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *_scales: object
    ) -> None:
        if kv_cache.numel():
            entries = torch.cat((latent[:, None], rotary), -1)
            write_cache(kv_cache.view(-1, 1, self.head_size), slot_mapping, entries)

    def forward_mqa(
        self, query_parts: tuple[Tensor, Tensor], kv_cache: Tensor, attn_metadata: Metadata, layer: torch.nn.Module
    ) -> tuple[Tensor, None]:
        query = torch.cat(query_parts, -1)
        out = torch.empty_like(query)
        tiles = attn_metadata.batch.tiles(self.sliding_window)
        attend(query, kv_cache.view(-1, 1, self.head_size), tiles, self.scale, out)
        return out[..., : self.kv_lora_rank], None


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for any backend that is not its own

    @staticmethod
    def get_impl_cls() -> type:
        return Attention

    @staticmethod
    def get_builder_cls() -> type:
        return MetadataBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBNHC,)  # a token's heads lie together, so a token is one row


class LatentBackend(Backend):
    @staticmethod
    def get_impl_cls() -> type:
        return LatentAttention

    @classmethod
    def is_mla(cls) -> bool:
        return True
