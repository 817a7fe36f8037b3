"""vLLM's gloo communicator, plus the two collectives that mixture-of-experts layers need across data ranks."""

import torch
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    """Rank i holds `sizes[i]` of the tokens, along dimension 0."""

    def all_gatherv(self, tensors: list[Tensor], dim: int, sizes: list[int]) -> list[Tensor]:
        return [self._gather_tokens(tensor, sizes) for tensor in tensors]

    def reduce_scatterv(self, tensor: Tensor, dim: int, sizes: list[int]) -> Tensor:
        return self.all_reduce(tensor.clone()).split(sizes)[self.rank_in_group]

    def _gather_tokens(self, tensor: Tensor, sizes: list[int]) -> Tensor:
        padded = tensor.new_zeros(1, max(sizes), *tensor.shape[1:])  # gloo gathers equal sizes only
        padded[0, : len(tensor)] = tensor
        return torch.cat([part[:size] for part, size in zip(self.all_gather(padded, 0), sizes, strict=True)])
