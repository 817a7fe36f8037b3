"""Prompts given as embeddings, which vLLM's standalone CPU runner lacks."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.model_states.default import DefaultModelState


@cache
def lift_refusal() -> None:
    find = VllmConfig._get_standalone_cpu_model_runner_unsupported_features
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda config: [
        feature for feature in find(config) if feature != "prompt embeddings"
    ]


class PromptEmbedsState(DefaultModelState):
    """Feeds the model embeddings at every step: a request's own where it has them, else its tokens'."""

    model: Any

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # By request: the position of its first embedding, the embeddings, and which of them to use.
        self.prompts: dict[str, tuple[int, Tensor, Tensor]] = {}

    def add_request(self, req_index: int, request: NewRequestData) -> None:
        super().add_request(req_index, request)
        if (embeds := request.prompt_embeds) is not None:
            offset = getattr(request, "prompt_embeds_offset", 0)  # vLLM 0.36 leaves out a cached prefix
            is_token = torch.tensor(request.prompt_is_token_ids or [False] * len(embeds), dtype=torch.bool)
            self.prompts[request.req_id] = offset, embeds.to(self.dtype), ~is_token

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self.prompts.pop(req_id, None)

    def prepare_inputs(self, batch: InputBatch, req_states: Any) -> dict[str, Tensor | None]:
        inputs = self.model.embed_input_ids(batch.input_ids)
        for index, req_id in enumerate(batch.req_ids):
            if req_id in self.prompts:
                offset, *tensors = self.prompts[req_id]
                first = batch.num_computed_tokens_np[index] - offset
                chunk = slice(first, first + batch.num_scheduled_tokens[index])
                embeds, given = (tensor[chunk] for tensor in tensors)
                inputs.narrow(0, int(batch.query_start_loc_np[index]), len(embeds))[given] = embeds[given]
        return {**super().prepare_inputs(batch, req_states), "input_ids": None, "inputs_embeds": inputs}
