"""A model as someone would train it on the real LigerMHC. Run as a script: PLAIN_FOLDER OUTPUT_FOLDER.

Liger's Triton kernels run on the CPU under TRITON_INTERPRET=1, which must be set before Triton is imported.
It saves the model, and logprobs.jsonl in the format of `verify --against`.
"""

import json
import sys
from pathlib import Path

import torch
from liger_kernel.transformers.mhc import LigerMHC
from torch import nn
from transformers import AutoModelForCausalLM

STREAMS, ITERATIONS = 4, 3  # so few that normalising rows and columns in the wrong order would show
TOKENS = [5, 90, 17, 211, 64, 300]


class Attention(nn.Module):
    def __init__(self, plain):
        super().__init__()
        self.norm, self.attn = plain.input_layernorm, plain.self_attn

    def forward(self, h):
        return self.attn(self.norm(h), **self.context)[0]


class Layer(nn.Module):
    def __init__(self, plain, is_last):
        super().__init__()
        options = {"hc": STREAMS, "c": plain.hidden_size, "tmax": ITERATIONS, "phi_dtype": torch.float32}
        self.first = LigerMHC(Attention(plain), allow_fp32=True, **options)
        self.second = LigerMHC(nn.Sequential(plain.post_attention_layernorm, plain.mlp), allow_fp32=True, **options)
        for wrapper in (self.first, self.second):
            for parameter in (wrapper.b, wrapper.alpha_pre, wrapper.alpha_post, wrapper.alpha_res):
                parameter.data += torch.randn_like(parameter)
            wrapper.phi.data *= 5  # Liger's start is so small that the mixes would hardly depend on the token
        self.is_last = is_last

    def forward(self, x, **context):
        self.first.layer.context = context
        x = self.second(self.first(torch.stack([x] * STREAMS, 2) if x.dim() == 3 else x))
        return x.mean(2) if self.is_last else x


@torch.no_grad()
def main(plain_folder, output):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(plain_folder)
    layers = model.model.layers
    model.model.layers = nn.ModuleList(Layer(plain, plain is layers[-1]) for plain in layers)
    model.save_pretrained(output)
    rows = model(torch.tensor([TOKENS]), use_cache=False).logits[0, :-1].log_softmax(-1)
    record = {"token_ids": TOKENS, "logprobs": rows[range(len(rows)), TOKENS[1:]].tolist()}
    Path(output, "logprobs.jsonl").write_text(json.dumps(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
