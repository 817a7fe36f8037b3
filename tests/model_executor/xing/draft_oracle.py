"""DeepSeek-V3's multi-token prediction block, made of transformers' modules. It shares no code with ours or vLLM's."""

import torch
from torch import nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3DecoderLayer, DeepseekV3RMSNorm

from tests.support.tiny_models import randomize


class DraftOracle(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.index, hidden = config.num_hidden_layers, config.hidden_size
        self.enorm, self.hnorm, norm = (DeepseekV3RMSNorm(hidden, config.rms_norm_eps) for _ in range(3))
        self.eh_proj = nn.Linear(2 * hidden, hidden, bias=False)
        self.layer = DeepseekV3DecoderLayer(config, self.index)
        self.shared_head = nn.ModuleDict({"norm": norm})
        randomize(self)
        self.layer.self_attn.q_a_proj.weight.data *= 1e-3  # so that the eps of the norm after it shows

    def stored_tensors(self):
        """Under the names of a published checkpoint, which has each expert apart."""
        tensors = {name.removeprefix("layer."): tensor for name, tensor in self.state_dict().items()}
        gate, up = tensors.pop("mlp.experts.gate_up_proj").chunk(2, 1)
        for part, stack in {"gate": gate, "up": up, "down": tensors.pop("mlp.experts.down_proj")}.items():
            tensors |= {f"mlp.experts.{index}.{part}_proj.weight": weight for index, weight in enumerate(stack)}
        return {f"model.layers.{self.index}.{name}": tensor for name, tensor in tensors.items()}

    def forward(self, target, next_ids, hidden_states):
        """The states for the next step of drafting, and the logits of the token after each of `next_ids`."""
        embeddings = target.model.embed_tokens(next_ids)
        embeddings[0] = 0  # as vLLM does for every such draft
        x = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden_states)], -1))[None]
        rotary = target.model.rotary_emb(x, torch.arange(len(next_ids))[None])
        mask = torch.full((len(next_ids),) * 2, -torch.inf).triu(1)[None, None]
        states = self.shared_head.norm(self.layer(x, attention_mask=mask, position_embeddings=rotary))[0]
        return states, target.lm_head(states)
