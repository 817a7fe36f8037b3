"""The one mHC model loop, around the attention, MLP and norm weights that vLLM builds for a backbone."""

from itertools import islice
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.sequence import IntermediateTensors

from vllm_mhc import ops
from vllm_mhc.model_executor.layers import HyperConnection, HyperHead, Update


class MhcDecoder:
    """Goes before a backbone's inner model class, whose `support_torch_compile` then compiles this forward."""

    # A pipeline boundary carries the streams and nothing else.
    supports_aux_hidden_states_over_pp = False

    layers: Any
    norm: Any
    embed_input_ids: Any
    start_layer: int
    end_layer: int
    aux_hidden_state_layers: tuple[int, ...]

    def __init__(self, *, vllm_config: VllmConfig, **kwargs: Any) -> None:
        super().__init__(vllm_config=vllm_config, **kwargs)  # type: ignore[call-arg]
        self.layout = layout = vllm_config.model_config.hf_config.mhc_layout()
        for layer in islice(self.layers, self.start_layer, self.end_layer):
            if "forward" in vars(layer):
                raise ValueError(
                    "vllm-mhc does not support weight offloading that wraps a layer's forward "
                    "(--offload-group-size, or --cpu-offload-gb without unified addressing)"
                )
            layer.attn_hc, layer.ffn_hc = HyperConnection(layout), HyperConnection(layout)
        if get_pp_group().is_last_rank and layout.spec.exit == "head":
            self.hc_head = HyperHead(layout)
        self.make_empty_intermediate_tensors = self._empty_streams
        # Here, so that every compile and the start-up check come before any graph capture.
        model_config, device_config = vllm_config.model_config, vllm_config.device_config
        ops.warm_up(layout.streams, layout.hidden, model_config.dtype, device_config.device, layout.spec)

    def _empty_streams(self, batch_size: int, dtype: torch.dtype, device: torch.device) -> IntermediateTensors:
        shape = (batch_size, self.layout.streams, self.layout.hidden)
        return IntermediateTensors({"hidden_states": torch.zeros(shape, dtype=dtype, device=device)})

    def attend(self, layer: Any, positions: Tensor, h_in: Tensor) -> Tensor:
        return layer.self_attn(positions=positions, hidden_states=h_in)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | IntermediateTensors | tuple[Tensor, list[Tensor]]:
        if get_pp_group().is_first_rank:
            embedded = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
            x = embedded.unsqueeze(1).repeat(1, self.layout.streams, 1)
        else:
            assert intermediate_tensors is not None
            x = intermediate_tensors["hidden_states"]

        # EAGLE's drafts take D-wide states: the mean of the streams.
        aux_hidden_states = []
        update = None
        for index, layer in enumerate(islice(self.layers, self.start_layer, self.end_layer), self.start_layer):
            x, h_in, h_post, h_res = layer.attn_hc(x, update, layer.input_layernorm)
            if index in self.aux_hidden_state_layers:
                aux_hidden_states.append(x.mean(1))
            update = Update(h_res, self.attend(layer, positions, h_in), h_post)
            x, h_in, h_post, h_res = layer.ffn_hc(x, update, layer.post_attention_layernorm)
            update = Update(h_res, layer.mlp(h_in), h_post)
        if update is not None:
            x = ops.mhc_post(x, *update, spec=self.layout.spec)

        if not get_pp_group().is_last_rank:
            return IntermediateTensors({"hidden_states": x})
        if self.end_layer in self.aux_hidden_state_layers:
            aux_hidden_states.append(x.mean(1))
        hidden_states = self.norm(self.hc_head(x) if self.layout.spec.exit == "head" else x.mean(1))
        return (hidden_states, aux_hidden_states) if aux_hidden_states else hidden_states
