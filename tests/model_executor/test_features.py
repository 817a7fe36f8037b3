import shutil
from functools import partial

import pytest
import torch
from compressed_tensors.compressors import pack_to_int32
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests.model_executor.parity import PROMPTS, TOLERANCE, generate, offline_error
from tests.support import engine
from tests.support.mhc_models import edit_config, edit_tensors
from tests.support.oracle import logprobs

pytestmark = pytest.mark.engine


@pytest.fixture(params=["vllm", "transformers"])
def open_llm(request):
    """Each feature, on native layers and on the Transformers backend."""
    return partial(engine.open_llm, model_impl=request.param)


def test_lora_on_the_backbone(open_llm, mhc_model, tmp_path):
    from vllm.lora.request import LoRARequest

    model = mhc_model("llama")
    torch.manual_seed(0)
    targets = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
    adapted = get_peft_model(model.oracle(), LoraConfig(r=8, target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    with open_llm(model.folder, enable_lora=True, max_lora_rank=8) as llm:
        with_adapter = generate(llm, lora_request=LoRARequest("adapter", 1, str(tmp_path)))
        assert offline_error(adapted.eval(), with_adapter) < TOLERANCE
        assert offline_error(model.oracle(), with_adapter) > 50 * TOLERANCE
        assert offline_error(model.oracle(), generate(llm)) < TOLERANCE
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(mhc_model("llama", seed=1).folder)})
        llm.reset_prefix_cache()
        assert offline_error(mhc_model("llama", seed=1).oracle(), generate(llm)) < TOLERANCE


def test_prompt_embeddings(open_llm, mhc_model):
    model = mhc_model("llama")
    oracle = model.oracle()
    prompts = [{"prompt_embeds": oracle.model.embed_tokens(torch.tensor(prompt)).detach()} for prompt in PROMPTS]
    with open_llm(model.folder, enable_prompt_embeds=True) as llm:
        assert offline_error(oracle, generate(llm, prompts)) < TOLERANCE


def test_dummy_weights_then_real_ones_in_parts_as_rl_trainers_send_them(open_llm, mhc_model):
    model = mhc_model("llama")
    tensors = list(load_file(model.folder / "model.safetensors").items())
    with open_llm(model.folder, load_format="dummy", enable_prefix_caching=False) as llm:
        assert offline_error(model.oracle(), generate(llm)) > 50 * TOLERANCE
        for part in (tensors[::2], tensors[1::2]):
            llm.apply_model(lambda served, part=part: served.load_weights(part))
        assert offline_error(model.oracle(), generate(llm)) < TOLERANCE


def test_auxiliary_hidden_states_are_the_mean_of_the_streams(open_llm, mhc_model):
    """The CPU host has no speculative decoding, so this asks the model as EAGLE-3's runner does."""
    model, prompt, seen = mhc_model("llama"), PROMPTS[2], []

    def ask(served):
        forward = served.forward

        def keep_auxiliary(**inputs):
            hidden_states, auxiliary = forward(**inputs)
            seen.append(auxiliary)
            return hidden_states

        served.set_aux_hidden_state_layers((0, 2, 3))
        served.forward = keep_auxiliary

    with open_llm(model.folder) as llm:
        llm.apply_model(ask)
        generate(llm, [prompt])
    oracle, final = model.oracle(), []
    oracle.model.hc_head.register_forward_pre_hook(lambda _module, inputs: final.append(inputs[0]))
    logprobs(oracle, prompt)
    streams = [oracle.model.layers[0].entering, oracle.model.layers[2].entering, *final]
    torch.testing.assert_close(seen[0], [x[0].mean(1) for x in streams], atol=1e-4, rtol=0)


def test_bfloat16_keeps_the_mhc_tensors_in_fp32(open_llm, mhc_model):
    model = mhc_model("llama")
    with open_llm(model.folder, dtype="bfloat16") as llm:
        (parameters,) = llm.apply_model(lambda served: dict(served.named_parameters()))
        torch.testing.assert_close(
            {name: parameters[name].data for name in model.tensors}, model.tensors, rtol=0, atol=0
        )
        assert offline_error(model.oracle(), generate(llm)) < 0.2


def test_a_quantised_backbone(open_llm, mhc_model, tmp_path):
    """8-bit weights, against the oracle on the same weights expanded."""
    model = mhc_model("llama")
    folder, oracle, changes = shutil.copytree(model.folder, tmp_path / "model"), model.oracle(), {}
    for name, module in oracle.named_modules():
        if name.endswith("_proj"):
            scale = module.weight.data.abs().amax(1, keepdim=True) / 127
            integers = (module.weight.data / scale).round()
            module.weight.data = integers * scale
            changes[f"{name}.weight"] = None
            changes[f"{name}.weight_packed"] = pack_to_int32(integers.to(torch.int8), 8).contiguous()
            changes[f"{name}.weight_scale"] = scale
            changes[f"{name}.weight_shape"] = torch.tensor(integers.shape)
    scheme = {
        "targets": ["Linear"],
        "weights": {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"},
    }
    quantization = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
    edit_config(folder, quantization_config=quantization | {"config_groups": {"all": scheme}})
    edit_tensors(folder, changes)
    with open_llm(folder) as llm:
        assert offline_error(oracle, generate(llm)) < TOLERANCE

    # vLLM does not look for missing tensors in a quantised model.
    for name in ("model.hc_head.hc_base", "lm_head.weight", "model.layers.1.self_attn.k_proj.weight_scale"):
        edit_tensors(broken := shutil.copytree(folder, tmp_path / name), {name: None})
        with pytest.raises(ValueError, match=f"lacks .* {name.removesuffix('_scale')}"), open_llm(broken):
            pass


@pytest.mark.parametrize("damage", [lambda scale: scale * torch.nan, lambda scale: scale[:2]], ids=["nan", "short"])
def test_the_sharded_state_format_is_checked_too(open_llm, mhc_model, tmp_path, damage):
    model, name = mhc_model("llama"), "model.layers.0.attn_hc.scale"
    folder = shutil.copytree(model.folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with open_llm(model.folder) as llm:
        llm.collective_rpc("save_sharded_state", kwargs={"path": str(folder)})
    with open_llm(folder, load_format="sharded_state") as llm:
        assert offline_error(model.oracle(), generate(llm)) < TOLERANCE
    (part,) = folder.glob("*.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(part).items()}
    save_file(tensors | {name: damage(tensors[name])}, part)
    with pytest.raises(ValueError, match=f"{name} holds NaN"), open_llm(folder, load_format="sharded_state"):
        pass
