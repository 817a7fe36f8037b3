import copy
import json
import pickle

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import vllm_mhc.hf  # noqa: F401
from tests.support.mhc_models import MHC_FAMILIES, edit_config, edit_tensors, save_mhc_model
from tests.support.oracle import logprobs
from vllm_mhc.errors import CheckpointError

TOKENS = list(range(5, 300, 9))
BATCH = torch.tensor([TOKENS])

load = AutoModelForCausalLM.from_pretrained


def gradients(model):
    model.zero_grad()
    model(BATCH, labels=BATCH, use_cache=False).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("family", MHC_FAMILIES)
def test_each_family_matches_the_oracle_and_saves_what_it_loaded(family, tmp_path):
    tiny = save_mhc_model(family, tmp_path)
    model = load(tiny.folder)
    torch.testing.assert_close(logprobs(model, TOKENS), logprobs(tiny.oracle(), TOKENS), atol=1e-4, rtol=0)

    model.save_pretrained(tmp_path / "saved")
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny.folder, tmp_path / "saved"))
    torch.testing.assert_close(after, before, atol=0, rtol=0, check_dtype=False)
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (tiny.folder, tmp_path / "saved"))
    assert before.items() <= after.items()


def test_saving_one_file_over_shards_leaves_no_stale_index(llama, tmp_path):
    model = load(llama.folder)
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    model.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]


def test_the_mean_exit_matches_the_oracle(tmp_path):
    tiny = save_mhc_model("llama", tmp_path, streams=3, exit="mean")
    torch.testing.assert_close(logprobs(load(tiny.folder), TOKENS), logprobs(tiny.oracle(), TOKENS), atol=1e-4, rtol=0)


def test_generate_with_a_cache_and_left_padding_gives_the_oracles_tokens(llama):
    prompts = [TOKENS[:9], TOKENS[9:13]]
    padded = torch.tensor([[0] * (9 - len(prompt)) + prompt for prompt in prompts])
    generated = load(llama.folder).generate(padded, attention_mask=padded != 0, max_new_tokens=6, do_sample=False)
    oracle = llama.oracle()
    for prompt, answer in zip(prompts, generated[:, 9:].tolist(), strict=True):
        assert logprobs(oracle, prompt + answer).argmax(-1)[len(prompt) - 1 : -1].tolist() == answer


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_match_the_oracle_with_and_without_checkpointing(llama, reentrant):
    model = load(llama.folder).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    model.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(gradients(model), gradients(llama.oracle()), atol=1e-5, rtol=1e-3)
    assert len(calls) == (1 if reentrant is None else 2)


def test_trainer_lowers_the_loss_under_autocast_and_its_checkpoint_loads(llama, tmp_path):
    model = load(llama.folder)
    options = {"max_steps": 4, "learning_rate": 1e-3, "bf16": True, "use_cpu": True, "gradient_checkpointing": True}
    arguments = TrainingArguments(tmp_path, report_to=[], disable_tqdm=True, **options)
    Trainer(model, arguments, train_dataset=[{"input_ids": TOKENS, "labels": TOKENS}]).train()
    before, after = load(llama.folder), load(tmp_path / "checkpoint-4")
    assert after(BATCH, labels=BATCH).loss < 0.8 * before(BATCH, labels=BATCH).loss
    for name, parameter in after.mhc_parameters().items():
        assert not torch.equal(parameter, llama.tensors[name]), name


@pytest.mark.parametrize(
    "build",
    [
        lambda folder: load(folder, dtype=torch.bfloat16),
        lambda folder: load(folder, dtype=torch.float16),
        lambda folder: load(folder).to(torch.bfloat16),
        lambda folder: load(folder).half(),
    ],
)
def test_mhc_tensors_stay_fp32_in_a_half_precision_model(llama, build):
    model = build(llama.folder)
    torch.testing.assert_close(model.mhc_parameters(), llama.tensors, atol=0, rtol=0)
    assert model(BATCH).logits.element_size() == 2


def test_hidden_states_are_the_streams(llama):
    states = load(llama.folder)(BATCH, output_hidden_states=True).hidden_states
    assert [tuple(state.shape[2:]) for state in states] == [(128,), (4, 128), (4, 128), (128,)]


def test_a_model_built_from_a_config_starts_as_its_backbone(llama):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(llama.folder, hc_eps=1e-9))
    plain = load(llama.plain_folder)
    model.load_state_dict(plain.state_dict(), strict=False)
    torch.testing.assert_close(logprobs(model, TOKENS), logprobs(plain, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_exit(llama, clone):
    model = load(llama.folder)
    twin, expected = clone(model), logprobs(model, TOKENS)
    model.reset_mhc_parameters()
    assert torch.equal(logprobs(twin, TOKENS), expected)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.1.ffn_hc.base", None, "lacks mHC tensors: model.layers.1.ffn_hc.base"),
        ("model.layers.1.mlp.up_proj.weight", None, "lacks tensors for model.layers.1.mlp.up_proj.weight"),
        ("model.layers.3.ffn_hc.base", torch.ones(24), "unexpected mHC tensor model.layers.3.ffn_hc.base"),
        ("model.hc_head.hc_base", torch.ones(5), r"model.hc_head.hc_base has shape \(5,\)"),
        ("model.hc_head.hc_scale", torch.tensor([torch.nan]), "model.hc_head.hc_scale holds NaN"),
        ("model.hc_head.hc_scale", torch.ones(1, dtype=torch.int8), "hc_scale has dtype torch.int8"),
        ("model.hc_head.hc_scale", torch.ones(1).to(torch.float8_e4m3fn), "hc_scale has dtype torch.float8"),
        ("model.layers.0.self_attn.o_proj.bias", torch.ones(128), "unexpected tensor model.layers.0.self_attn.o_proj"),
    ],
)
def test_a_bad_tensor_stops_the_load(editable, name, tensor, message):
    edit_tensors(editable, {name: tensor})
    with pytest.raises(CheckpointError, match=message):
        load(editable, ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hc_exit": "mean"}, "unexpected mHC tensor model.hc_head"),
        ({"hc_mult": 2}, "config.json calls for"),
        ({"hc_mult": "4"}, "hc_mult is '4'"),
        ({"hidden_size": "128"}, "config.json: .*hidden_size"),
        ({"hc_eps": ...}, "hc_eps is missing"),
        ({"hc_transpose_res": "false"}, "hc_transpose_res is 'false'"),
        ({"hc_transpose": False}, "'hc_transpose' is not an mHC option"),
        ({"mhc_format_version": 2}, "mhc_format_version is 2"),
        ({"architectures": ["LlamaForCausalLM"]}, "model_type mhc_llama calls for"),
    ],
)
def test_a_bad_config_stops_the_load(editable, changes, message):
    edit_config(editable, **changes)
    with pytest.raises(CheckpointError, match=message):
        load(editable)


def test_the_final_norm_is_only_a_norm(llama):
    h = torch.randn(1, 3, 128)
    assert torch.equal(load(llama.folder).model.norm(h), load(llama.plain_folder).model.norm(h))


@torch.no_grad()
def test_the_model_compiles_without_a_graph_break(llama):
    model = load(llama.folder)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(BATCH, use_cache=False).logits, model(BATCH).logits)


def test_layers_offloaded_by_accelerate_match_the_oracle(llama, tmp_path):
    places = dict.fromkeys(["lm_head", *(f"model.{name}" for name in ("embed_tokens", "rotary_emb", "norm"))], "cpu")
    model = load(
        llama.folder, device_map=places | {"model.layers": "disk", "model.hc_head": "disk"}, offload_folder=tmp_path
    )
    torch.testing.assert_close(logprobs(model, TOKENS), logprobs(llama.oracle(), TOKENS), atol=1e-4, rtol=0)
