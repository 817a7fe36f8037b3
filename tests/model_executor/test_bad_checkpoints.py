import shutil

import pytest
import torch

from tests.support.engine import open_llm
from tests.support.mhc_models import edit_config, edit_tensors

pytestmark = pytest.mark.engine

SCALE = "model.layers.1.ffn_hc.scale"


@pytest.fixture
def folder(mhc_model, tmp_path):
    return shutil.copytree(mhc_model("llama").folder, tmp_path / "model")


def assert_refused(folder, message, **options):
    with pytest.raises(Exception, match=message), open_llm(folder, **options):
        pass


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({SCALE: None}, f"lacks mHC tensors: {SCALE}"),
        ({SCALE: torch.ones(4)}, rf"{SCALE} has shape \(4,\); config.json calls for \(3,\)"),
        ({SCALE: torch.tensor([1, torch.nan, 1])}, f"{SCALE} holds NaN or Inf"),
        ({"model.layers.7.ffn_hc.scale": torch.ones(3)}, "unexpected mHC tensor model.layers.7.ffn_hc.scale"),
        ({"model.layers.0.self_attn.o_proj.weight": None}, "lacks tensors for model.layers.0.self_attn.o_proj.weight"),
        ({"model.layers.0.self_attn.k_proj.weight": None}, "lacks tensors for model.layers.0.self_attn.k_proj.weight"),
        ({"model.layers.0.self_attn.o_proj.bias": torch.ones(128)}, "unexpected tensor .*o_proj.bias"),
        ({SCALE: torch.ones(3, dtype=torch.int8)}, "must not be quantised"),
    ],
    ids=[
        "missing",
        "misshapen",
        "nan",
        "extra",
        "missing from the backbone",
        "a third of qkv",
        "stray bias",
        "integers",
    ],
)
def test_bad_tensors_are_named(folder, changes, message):
    edit_tensors(folder, changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hc_mult": 2}, "hc_head.hc_base has shape"),
        ({"hc_exit": "mean"}, "unexpected mHC tensor model.hc_head"),
        ({"hc_mult": "4"}, "hc_mult is '4'"),
        ({"hc_sinkhorn_iters": ...}, "hc_sinkhorn_iters is missing"),
        ({"mhc_format_version": 2}, "mhc_format_version is 2"),
        ({"model_type": "llama"}, "contradicts model_type"),
        ({"architectures": ["MhcQwen3ForCausalLM"]}, "architectures"),
    ],
    ids=str,
)
def test_contradictory_configs_are_named(folder, changes, message):
    edit_config(folder, **changes)
    assert_refused(folder, message)


def test_one_missing_expert_is_named(mhc_model, tmp_path):
    folder = shutil.copytree(mhc_model("qwen3_moe").folder, tmp_path / "model")
    edit_tensors(folder, {"model.layers.2.mlp.experts.3.down_proj.weight": None})
    assert_refused(folder, "lacks tensors for model.layers.2.mlp.experts.down_proj")


def test_a_truncated_shard_is_named(folder):
    shard = folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    assert_refused(folder, f"{shard} is truncated or damaged")


def test_float16_on_deepseek_is_refused(mhc_model):
    assert_refused(mhc_model("deepseek_v3").folder, "does not support float16 on DeepSeek-V3", dtype="float16")
