"""Recognise trained mHC tensors under other projects' names, and map those names to ours."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_mhc.errors import CheckpointError

Shapes = Mapping[str, tuple[int, ...]]

_INEXPRESSIBLE = {
    r"static_alpha|dynamic_alpha_fn": "lucidrains' hyper-connections normalise each stream alone, not all together",
    r"H_(res|pre|post)_logits": "its gates are softmaxes and its Sinkhorn runs in the log domain",
    r"phi_(pre|post|res)\.": "its read gate is a softmax, not a sigmoid",
    r"input_mix_weight_|block_inject_weight": "Qwen4's hyper-connections gate each channel, not each stream",
    r"mapping_proj\.": "Megatron can add its eps to the RMS, outside the square root, and the tensors do not say",
}
_DEEPSEEK = re.compile(r"(?:model\.)?(?:(layers\.\d+)\.hc_(attn|ffn)|hc_head)_(fn|base|scale)")
_TRANSFORMERS = re.compile(r".+\.(?:\d+\.(?:attn|ffn)_hc\.|hc_head\.hc_)(?:fn|base|scale)")

_LIGER_PHI = re.compile(r"(model\.layers\.\d+)\.(.+)\.phi")
_LIGER_SCALES = ("alpha_pre", "alpha_post", "alpha_res")
# LigerMHC's maths and the defaults of its arguments, which it does not save.
_LIGER_OPTIONS = {"hc_transpose_res": False, "hc_pre_eps": 0.0, "hc_norm_eps": 1e-6, "hc_post_scale": 2.0}
_BLOCK_PARTS = {
    "attn_hc": re.compile(r"(?:^|\.)((?:[qkvo]|q_[ab]|kv_[ab])_(?:proj\w*|norm|layernorm)\..+|rotary_emb\..+)"),
    "ffn_hc": re.compile(r"(?:^|\.)((?:(?:gate|up|down)_proj|gate|experts|shared_experts)\..+)"),
}
_SITE_WORDS = {"attn_hc": re.compile("attn|attention"), "ffn_hc": re.compile("ffn|mlp|moe|feed_forward")}
_MODULES = {"attn_hc": ("self_attn", "input_layernorm"), "ffn_hc": ("mlp", "post_attention_layernorm")}


@dataclass
class Naming:
    """How one source's tensors become ours."""

    scheme: str
    options: dict[str, Any]  # the config keys that these names imply
    mhc: dict[str, tuple[str, ...]]  # our name -> the tensor that holds it, or the scalars that make it up
    transposed_fn: bool = False
    renamed: dict[str, str] = field(default_factory=dict)  # backbone tensors: their name -> ours

    def backbone_names(self, shapes: Shapes) -> dict[str, str]:
        """Their name -> ours, for every tensor that is not mHC's."""
        taken = {name for names in self.mhc.values() for name in names}
        theirs: dict[str, str] = {}
        for name in (name for name in shapes if name not in taken):
            _claim(theirs, self.renamed.get(name, name), name)
        return {name: ours for ours, name in theirs.items()}


def _claim(names: dict[str, Any], ours: str, theirs: object) -> None:
    if ours in names:
        raise CheckpointError(f"both {names[ours]} and {theirs} stand for {ours}")
    names[ours] = theirs


def recognise(shapes: Shapes) -> Naming | None:
    """None for a model with no trained mHC tensors."""
    for pattern, reason in _INEXPRESSIBLE.items():
        if name := next(filter(re.compile(pattern).search, shapes), None):
            raise CheckpointError(f"tensor {name} is from maths that cannot be expressed exactly: {reason}")
    mhc: dict[str, tuple[str, ...]] = {}
    for name in shapes:
        if match := _DEEPSEEK.fullmatch(name):
            layer, site, part = match.groups()
            _claim(mhc, f"model.{layer}.{site}_hc.{part}" if layer else f"model.hc_head.hc_{part}", (name,))
        elif _TRANSFORMERS.fullmatch(name):
            _claim(mhc, name, (name,))
    if any(map(_LIGER_PHI.fullmatch, shapes)):
        return _liger(shapes, mhc)
    if any(ours == theirs and "_hc." in ours for ours, (theirs,) in mhc.items()):
        # transformers' module only returns the mixing matrix. Applying it is up to each model's own layer.
        return Naming("transformers'", {}, mhc)
    return Naming("DeepSeek's", {"hc_transpose_res": True}, mhc) if mhc else None


def _liger(shapes: Shapes, mhc: dict[str, tuple[str, ...]]) -> Naming:
    naming = Naming("LigerMHC's", _LIGER_OPTIONS, mhc, transposed_fn=True)
    wrapped: dict[str, list[str]] = defaultdict(list)
    for name in shapes:
        wrapper, _, inner = name.partition(".layer.")
        if inner:
            wrapped[wrapper].append(inner)
    for match in filter(None, map(_LIGER_PHI.fullmatch, shapes)):
        layer, wrapper = match[1], f"{match[1]}.{match[2]}"
        site = _site(wrapper, wrapped[wrapper])
        for part, names in {"fn": ("phi",), "base": ("b",), "scale": _LIGER_SCALES}.items():
            sources = tuple(f"{wrapper}.{name}" for name in names)
            if missing := [name for name in sources if name not in shapes]:
                raise CheckpointError(f"the checkpoint lacks LigerMHC's {missing[0]}")
            _claim(mhc, f"{layer}.{site}.{part}", sources)
        for inner in wrapped[wrapper]:
            name = f"{wrapper}.layer.{inner}"
            naming.renamed[name] = f"{layer}.{_unwrapped(name, inner, shapes[name], site)}"
    return naming


def _site(wrapper: str, wrapped: list[str]) -> str:
    """Whether a LigerMHC surrounds attention or the MLP: by what it holds or, if it holds nothing, by its name."""
    sites = [site for site, part in _BLOCK_PARTS.items() if any(map(part.search, wrapped))]
    sites = sites or [site for site, word in _SITE_WORDS.items() if word.search(wrapper)]
    if len(sites) != 1:
        raise CheckpointError(f"the LigerMHC at {wrapper} must wrap either one attention block or one MLP")
    return sites[0]


def _unwrapped(name: str, inner: str, shape: tuple[int, ...], site: str) -> str:
    block, norm = _MODULES[site]
    if part := _BLOCK_PARTS[site].search(inner):
        return f"{block}.{part[1]}"
    if inner.endswith(".weight") and len(shape) == 1:
        return f"{norm}.weight"
    raise CheckpointError(f"tensor {name} is neither the block's RMSNorm gain nor part of the backbone's {block}")
