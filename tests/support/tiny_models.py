"""Tiny random transformers checkpoints of each backbone family, built offline."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

# Qwen's own markers: transformers gives a Qwen checkpoint Qwen's tokenizer class, which expects the first.
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCAB_SIZE = 320

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2, "norm_topk_prob": True}
_FAMILIES = {
    "llama": {},
    "mistral": {"head_dim": 32, "sliding_window": 24},
    "qwen2": {},
    "qwen3": {"head_dim": 64},  # not hidden_size / heads, as in the real ones
    "qwen3_moe": {**_EXPERTS, "head_dim": 32, "num_experts": 4},
    "deepseek_v3": {
        **_EXPERTS,
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "n_group": 2,
        "topk_group": 1,
        # Published configs spell these out. transformers assumes them; vLLM assumes DeepSeek-V2's.
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    },
}
FAMILIES = tuple(_FAMILIES)


def save_tiny_model(family, folder, **config_overrides):
    """Write a plain fp32 checkpoint with its tokenizer, the same one at every call, and return its folder."""
    config = AutoConfig.for_model(family, **{**_COMMON, **_FAMILIES[family], **config_overrides})
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(config)
    randomize(model)
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return Path(folder)


def randomize(model):
    """Give activations and logits about unit variance, so that every tensor shows in the logprobs."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if "norm" in name or ".ln_" in name:
            tensor.copy_(1 + 0.2 * noise)
        elif tensor.ndim <= 1:
            tensor.copy_(0.2 * noise)
        elif name.removesuffix(".weight").endswith(("embed_tokens", "wte", "embed_in", "embeddings")):
            tensor.copy_(noise)
        else:
            tensor.copy_(noise / tensor.shape[-1] ** 0.5)


def _tokenizer():
    """Byte-level BPE: every byte, then pairs of letters until the vocabulary is full."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(a, b) for a in "Ġtnshrdl" for b in "aeiouthy"][: VOCAB_SIZE - len(tokens)]
    tokens += [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    pad, bos, eos = SPECIAL_TOKENS
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=pad, bos_token=bos, eos_token=eos, chat_template=CHAT_TEMPLATE
    )
