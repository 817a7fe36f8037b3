"""Sequence parallelism: between blocks, each tensor-parallel rank holds the streams of only its share of the tokens.

A rank then does 1/TP of each seam. The all-reduce after a block becomes a reduce-scatter, and an all-gather comes
before the next block, which together move the same bytes.
"""

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group


def is_sequence_parallel(vllm_config: VllmConfig) -> bool:
    """By any of vLLM's three switches. vllm-ascend's FlashComm1 is the first."""
    parallel = vllm_config.parallel_config
    switches = (
        parallel.use_sequence_parallel_moe,
        getattr(parallel, "enable_hc_sp", False),  # not in vLLM 0.30
        getattr(vllm_config.compilation_config.pass_config, "enable_sp", False),  # only in vLLM 0.30
    )
    return parallel.tensor_parallel_size > 1 and any(switches)


def skip_all_reduce(linear: nn.Module) -> bool:
    """Ask a block's last linear layer to leave the sum over ranks to `own_share`, and say whether it will."""
    if getattr(linear, "custom_op", None) is None:  # vllm-ascend's special layouts do their own communication
        setattr(linear, "reduce_results", False)  # noqa: B010
    return not linear.reduce_results


# Opaque, or a compiled graph would keep the padding of the batch that it was traced with.
@torch.library.custom_op("vllm_mhc::own_share", mutates_args=())
def own_share(rows: Tensor, is_partial: bool) -> Tensor:
    """This rank's tokens of `rows`, summed over the ranks if each has a part. Zeros pad a ragged batch."""
    group = get_tp_group()
    if padding := -len(rows) % group.world_size:
        rows = torch.cat([rows, rows.new_zeros(padding, *rows.shape[1:])])
    return group.reduce_scatter(rows, 0) if is_partial else rows.chunk(group.world_size)[group.rank_in_group].clone()


@own_share.register_fake
def _own_share_shape(rows: Tensor, is_partial: bool) -> Tensor:
    ranks = get_tp_group().world_size
    return rows.new_empty((rows.shape[0] + ranks - 1) // ranks, *rows.shape[1:])


def all_tokens(share: Tensor, positions: Tensor) -> Tensor:
    """Every rank's share, without the padding."""
    return get_tp_group().all_gather(share, 0)[: positions.shape[-1]]
