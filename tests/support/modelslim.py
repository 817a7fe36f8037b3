"""A stand-in for ModelSlim, Ascend's quantiser."""

import json

import torch
from safetensors.torch import load_file, save_file

ROTATION_FILE = "optional/quarot.safetensors"


def rotate_as_modelslim_does(folder, rotates_mhc=False):
    """QuaRot: fold each norm's gain into what reads it, then turn the residual. It saves one file and no index."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    rotation = torch.linalg.qr(torch.randn(128, 128, generator=torch.Generator().manual_seed(0)))[0].contiguous()
    readers = {"q_proj": "input", "k_proj": "input", "v_proj": "input", "gate_proj": "post_attention"}
    readers["up_proj"] = "post_attention"
    for name, weight in list(tensors.items()):
        module, layer = name.split(".")[-2], ".".join(name.split(".")[:3])
        if module in (*readers, "lm_head"):
            norm = "model.norm" if module == "lm_head" else f"{layer}.{readers[module]}_layernorm"
            tensors[name] = weight * tensors[f"{norm}.weight"] @ rotation
        elif module in ("o_proj", "down_proj"):
            tensors[name] = rotation.T @ weight
        elif module == "embed_tokens" or (rotates_mhc and name.endswith("fn")):
            tensors[name] = (weight.view(-1, 128) @ rotation).view_as(weight)
    tensors |= {name: torch.ones(128) for name in tensors if "norm" in name}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "quant_model_weights.safetensors")
    (folder / "optional").mkdir()
    save_file({"global_rotation": rotation}, folder / ROTATION_FILE)
    optional = {"optional": {"quarot": {"rotation_map": {"global_rotation": ROTATION_FILE}}}}
    (folder / "quant_model_description.json").write_text(json.dumps(dict.fromkeys(tensors, "FLOAT") | optional))
