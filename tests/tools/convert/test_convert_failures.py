"""Whatever goes wrong, the cause is named and nothing is left behind or overwritten."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support.mhc_models import edit_config, edit_tensors
from vllm_mhc.cli import main
from vllm_mhc.tools.convert import convert


@pytest.fixture
def refusal(source, dest, capsys):
    def run(*options):
        assert main(["convert", str(source), str(dest), *options]) == 1
        assert not list(dest.parent.iterdir())
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "unheard_of"}, "transformers does not know the model type 'unheard_of'"),
        ({"model_type": "vit"}, "vit is not a causal language model"),
        ({"model_type": "gemma3"}, "gemma3 is made of several models"),
        ({"model_type": "bloom"}, "bloom cannot carry mHC: in layer 0 (BloomBlock), the residual is replaced"),
        ({"model_type": "mhc_llama"}, "already an mHC checkpoint"),
        ({"model_type": "xing4_0"}, "already an mHC checkpoint"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hc_mult": 4}, "sets hc_mult, but there are no mHC tensors"),
        ({"num_hidden_layers": 4}, "lacks tensors for model.layers.3"),
        ({"num_hidden_layers": 2}, "model.layers.2"),
        ({"hidden_size": 64}, "config.json calls for (320, 64)"),
        ({"hidden_size": "128"}, "'hidden_size' expected int, got str"),
        ({"rms_norm_eps": "1e-5"}, "'rms_norm_eps' expected float, got str"),
    ],
)
def test_a_config_that_does_not_fit(source, refusal, changes, message):
    edit_config(source, **changes)
    assert message in refusal()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "llama",}', "line 1 column 2"),
        ('{"hidden_size": 128, "hidden_size": 64}', "'hidden_size' is given twice"),
        ("[]", "expected an object"),
    ],
)
def test_a_config_that_is_ambiguous_or_not_json(source, refusal, text, message):
    (source / "config.json").write_text(text)
    assert message in refusal()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_gives_the_same_result(source, dest, tmp_path, encoding):
    convert(source, tmp_path / "clean")
    path = source / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    convert(source, dest)
    assert (dest / "config.json").read_bytes() == (tmp_path / "clean" / "config.json").read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["hc_post_scale=1"], "hc_post_scale cannot be set for a plain model"),
        (["tmax=10"], "--set tmax would change nothing"),
        (["sliding_window=16"], "--set sliding_window would change nothing"),
        (["rope_theta=5"], "--set rope_theta would change nothing"),  # beside rope_parameters
        (["transformers_weights=other.safetensors"], "--set transformers_weights would change nothing"),
        (["hc_iters=3"], "'hc_iters' is not an mHC option"),
        (["hidden_size=65536", "num_hidden_layers=10000"], "num_hidden_layers is 10000; expected 1 to 1000"),
        (["hidden_size=65536"], "config.json calls for (320, 65536)"),
        ([f"vocab_size={10**30}"], "llama cannot carry mHC: while it is built"),
        ([f"rms_norm_eps={10**400}"], "rms_norm_eps"),
    ],
)
def test_an_override_that_does_nothing_or_does_harm(refusal, settings, message):
    assert message in refusal(*(f"--set={setting}" for setting in settings))


@pytest.mark.parametrize("model_type", ["granite", "gemma", "smollm3"])
def test_one_backbone_is_not_read_as_another(source, refusal, model_type):
    edit_config(source, model_type=model_type)
    assert f"transformers runs this model as {model_type}" in refusal("--set", "model_type=llama")


def test_a_model_type_of_ones_own_with_keys_that_the_backbone_ignores(source, refusal):
    edit_config(source, model_type="mine", residual_multiplier=0.22)
    assert "sets residual_multiplier, which llama would ignore" in refusal("--set", "model_type=llama")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.embed_tokens.weight", None, "lacks tensors for"),
        ("lm_head.weight", None, "lacks tensors for"),
        ("model.layers.1.self_attn.k_proj.weight", None, "lacks tensors for"),
        ("model.layers.1.self_attn.k_proj.weight", torch.ones(128, 128), "tensor"),
        ("model.layers.0.stream_gate.weight", torch.ones(4), "unexpected tensor"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(128), "unexpected tensor"),
        ("model.layers.0.self_attn.q_proj.lora_A.default.weight", torch.ones(2, 128), "unexpected tensor"),
    ],
)
def test_tensors_that_are_not_the_backbones(source, refusal, name, tensor, message):
    edit_tensors(source, {name: tensor})
    assert f"{message} {name}" in refusal()


def test_an_adapter_that_transformers_would_apply(source, refusal):
    (source / "adapter_config.json").write_text("{}")
    assert "holds a PEFT adapter" in refusal()


def test_a_tokenizer_that_does_not_load(source, refusal):
    (source / "tokenizer.json").write_text("{")
    assert "cannot load the source's tokenizer" in refusal()


def test_a_module_that_cannot_be_imported(refusal):
    assert "--import no_such_module: No module named" in refusal("--import", "no_such_module")


def test_a_truncated_shard(source, refusal):
    shard = source / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard} is missing, truncated" in refusal()


def test_weights_in_another_format(source, refusal):
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    assert "call save_pretrained" in refusal()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"x": "../a.safetensors"}, "not a file inside the model's folder"),
        ({"x": "/a.safetensors"}, "not a file inside the model's folder"),
        ({"x": "b.safetensors"}, "b.safetensors is missing"),
        ({"x": "a.safetensors"}, "puts x in a.safetensors, but no shard holds it"),
    ],
)
def test_a_bad_index(source, refusal, entry, message):
    (source / "model.safetensors").rename(source / "a.safetensors")
    weight_map = {"model.norm.weight": "a.safetensors", **entry}
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert message in refusal()


def test_too_little_space_is_refused_before_copying(refusal, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000_000))
    assert "its disk has 1 MB free" in refusal()


def test_a_disk_that_fills_midway(refusal, monkeypatch):
    def fill_up(_source, target):
        target.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fill_up)
    assert "No space left" in refusal()


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_midway(source, dest, number):
    script = f"""
import shutil, signal, sys
from vllm_mhc.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
copy = shutil.copyfile
shutil.copyfile = lambda *paths: (copy(*paths), signal.raise_signal({number.value}))
sys.exit(main())
"""
    assert subprocess.run([sys.executable, "-c", script, "convert", source, dest]).returncode == 128 + number
    assert not list(dest.parent.iterdir())


@pytest.mark.parametrize("create", [lambda p: p.mkdir(), lambda p: p.touch(), lambda p: p.symlink_to("nowhere")])
@pytest.mark.parametrize("midway", [False, True])
def test_dest_is_never_replaced(source, dest, monkeypatch, create, midway):
    made = []

    def make_dest(*_):
        if not made:
            create(dest)
            made.append(dest.lstat())

    monkeypatch.setattr(shutil, "copyfile", make_dest)
    if not midway:
        make_dest()
    with pytest.raises(FileExistsError, match="never overwritten"):
        convert(source, dest)
    assert [path.lstat() for path in dest.parent.iterdir()] == made
