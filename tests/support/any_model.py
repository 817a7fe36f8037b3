"""A tiny random model of any causal type in transformers, and an independent mHC oracle for it."""

import copy
import json
import re
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection, DeepseekV4HyperHead

from tests.support.mhc_models import edit_config
from tests.support.oracle import logprobs
from tests.support.tiny_models import VOCAB_SIZE, randomize
from vllm_mhc.tools.convert import convert

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
HIDDEN, LAYERS, HEADS, HEAD_SIZE, WINDOW = 64, 4, 4, 16, 24

# A config gets those of these keys that it has.
_SMALL = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCAB_SIZE),
    **dict.fromkeys(("hidden_size", "word_embed_proj_dim", "embedding_dim", "lru_width", "embedding_size"), HIDDEN),
    **dict.fromkeys(("num_hidden_layers", "decoder_layers"), LAYERS),
    **dict.fromkeys(("num_attention_heads", "decoder_attention_heads"), HEADS),
    **dict.fromkeys(("head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "kv_channels"), HEAD_SIZE),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "ffn_dim", "decoder_ffn_dim", "dff"), 96),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 32),
    **dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "num_key_value_heads"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "n_shared_experts"), 1),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank"), 32),
    **dict.fromkeys(("max_position_embeddings", "max_target_positions"), 256),
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "rotary_dim": 8,
}
_MAMBA = {"hidden_size": HIDDEN, "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_BOTH_KINDS = {"num_hidden_layers": LAYERS, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SPECIAL = {
    **dict.fromkeys(("gemma3_text", "kolibri1"), _BOTH_KINDS),
    "bamba": {**_MAMBA, "attn_layer_indices": [1, 3]},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 128},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "gpt_neo": {"num_layers": LAYERS, "attention_types": [[["global", "local"], 2]], "window_size": WINDOW},
    "granitemoehybrid": {**_MAMBA, "num_hidden_layers": LAYERS, "layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"num_hidden_layers": LAYERS, "layer_types": ["conv", "full_attention"] * 2},
    "lfm2": {"num_hidden_layers": LAYERS, "layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"hidden_size": HIDDEN, "num_heads": 8, "head_dim": 16, "residual_in_fp32": False},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "chunk_size": 16},
    "kolibri1_1": {"index_num_heads": 1, "num_hidden_layers": 5},  # its fifth layer is the first with an indexer
    "youtu": {"pad_token_id": None},  # transformers would zero that row of the tied head whenever it loads the model
}


def tiny_config(model_type, **overrides):
    config_class = CONFIG_MAPPING[model_type]
    default = config_class(**_SPECIAL.get(model_type, {}))
    keys = {
        key: value
        for key, value in _SMALL.items()
        if (key in vars(default) or key in default.attribute_map)
        and default.attribute_map.get(key) not in overrides  # or this other name for the key would win
        and not isinstance(getattr(config_class, key, None), property)
    }
    if getattr(default, "sliding_window", None):
        keys["sliding_window"] = WINDOW
    if "kv_lora_rank" in keys:
        keys["num_key_value_heads"] = HEADS
    return config_class(**copy.deepcopy(keys | _SPECIAL.get(model_type, {}) | overrides))


def save_plain_model(model_type, folder, **overrides):
    config = tiny_config(model_type, **overrides)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in AutoModelForCausalLM.from_config(config).parameters())
    assert size < 3e7, f"the tiny {model_type} has {size} parameters"
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    randomize(model)
    model.save_pretrained(folder)
    return Path(folder)


class NoTinyConfig(Exception):
    pass


def save_working_model(model_type, folder):
    """As `save_plain_model`, for a type whose tiny config may not even run in plain transformers."""
    try:
        logprobs(AutoModelForCausalLM.from_pretrained(save_plain_model(model_type, folder)), range(3, 9))
    except Exception as error:
        raise NoTinyConfig(model_type) from error
    return Path(folder)


def convert_with_oracle(plain_folder):
    """An mHC checkpoint with random mHC tensors beside the plain one, and its oracle."""
    convert(plain_folder, folder := plain_folder.with_name("mhc"))
    return folder, load_any_oracle(plain_folder, folder, randomize_mhc(folder))


def randomize_mhc(folder):
    """Give a freshly converted checkpoint trained-looking mHC tensors, and return them."""
    shard, generator = sorted(folder.glob("*.safetensors"))[-1], torch.Generator().manual_seed(0)
    tensors = {}
    for name, tensor in load_file(shard).items():
        noise = torch.randn(tensor.shape, generator=generator)
        tensors[name] = noise / tensor.shape[-1] ** 0.5 if name.endswith("fn") else 0.5 * noise + name.endswith("scale")
    save_file(tensors, shard, {"format": "pt"})
    edit_config(folder, hc_eps=1e-2, hc_norm_eps=1e-5)
    return tensors


_ATTENTION = re.compile("attn|attention|mamba|conv|temporal|mlstm")
_NOT_A_BLOCK = re.compile("norm|^ln|dropout")


def _first(output):
    return output[0] if isinstance(output, tuple) else output


def _with_first(output, value):
    return (value, *output[1:]) if isinstance(output, tuple) else value


class _OracleLayer:
    """Treats a plain layer as a black box. What one block adds is what the layer adds with the other silenced."""

    def __init__(self, layer, connections, collapse):
        self.plain, self.connections, self.collapse = layer.forward, connections, collapse
        blocks = {name: child for name, child in layer.named_children() if not _NOT_A_BLOCK.search(name)}
        attention = [child for name, child in blocks.items() if _ATTENTION.search(name) and "mlp" not in name]
        others = [child for child in blocks.values() if child not in attention]
        self.silenced = [others, attention] if len(connections) == 2 else [[]]

    def _run(self, silenced, h_in, args, kwargs):
        def silence(_module, _inputs, output):
            return _with_first(output, torch.zeros_like(_first(output)))

        hooks = [module.register_forward_hook(silence) for module in silenced]
        output = self.plain(h_in, *args, **kwargs)
        for hook in hooks:
            hook.remove()
        return output

    def __call__(self, hidden_states, *args, **kwargs):
        x = hidden_states if hidden_states.dim() == 4 else torch.stack([hidden_states] * 4, 2)
        for connection, silenced in zip(self.connections, self.silenced, strict=True):
            post, mix, h_in = connection(x)
            output = self._run(silenced, h_in, args, kwargs)
            x = post[..., None] * (_first(output) - h_in)[:, :, None] + torch.einsum("bsji,bsjd->bsid", mix, x)
        return _with_first(output, self.collapse(x))


def load_any_oracle(plain_folder, mhc_folder, tensors):
    """The plain model with transformers' DeepSeek-V4 hyper-connections. It shares no code with vllm_mhc."""
    model = AutoModelForCausalLM.from_pretrained(plain_folder, dtype=torch.float32, attn_implementation="eager")
    keys = json.loads((mhc_folder / "config.json").read_text())
    config = SimpleNamespace(**keys | {"hidden_size": model.config.hidden_size, "rms_norm_eps": keys["hc_norm_eps"]})

    def module(kind, prefix):
        built = kind(config)
        built.load_state_dict({name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)})
        return built

    head = next(name for name in tensors if name.endswith("hc_fn")).removesuffix("hc_fn")
    paths = {name.removesuffix(".attn_hc.fn") for name in tensors if name.endswith(".attn_hc.fn")}
    for path in paths:
        sites = [f"{path}.{site}." for site in ("attn_hc", "ffn_hc") if f"{path}.{site}.fn" in tensors]
        is_last = path.endswith(f".{len(paths) - 1}")
        collapse = module(DeepseekV4HyperHead, head) if is_last else lambda x: x
        layer = model.get_submodule(path)
        layer.forward = _OracleLayer(layer, [module(DeepseekV4HyperConnection, site) for site in sites], collapse)
    return model.eval()
