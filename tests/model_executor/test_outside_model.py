"""examples/outside_model: another package's mHC architecture, on our public names."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.model_executor.parity import SERVER_FLAGS, TOLERANCE, assert_http_parity, generate, offline_error
from tests.support.engine import open_llm, serve
from tests.support.mhc_models import edit_config, edit_tensors

pytestmark = pytest.mark.engine

PACKAGE = Path(__file__).parents[2] / "examples" / "outside_model"
SCALE = "model.layers.1.ffn_hc.scale"


@pytest.fixture
def folder(mhc_model, tmp_path):
    folder = shutil.copytree(mhc_model("llama").folder, tmp_path / "model")
    edit_config(folder, model_type="llama", architectures=["ToyMhcForCausalLM"])
    return folder


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.syspath_prepend(PACKAGE)
    __import__("toy_mhc").register()


@pytest.mark.slow
def test_it_installs_and_is_served_compiled_with_the_flag(mhc_model, folder, tmp_path):
    source, site = shutil.copytree(PACKAGE, tmp_path / "source"), tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", site, source], check=True)
    compiled = '--compilation-config={"backend": "eager"}'
    with serve(folder, *SERVER_FLAGS, compiled, env={"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}) as server:
        assert_http_parity(server, mhc_model("llama").oracle())
        assert "Resolved architecture: ToyMhcForCausalLM" in server.log


@pytest.mark.usefixtures("registered")
def test_it_is_served_without_the_flag_and_its_reloads_are_checked(mhc_model, folder):
    with open_llm(folder, enable_prefix_caching=False) as llm:
        edit_tensors(folder, {SCALE: torch.full((3,), torch.inf), "model.norm.weight": torch.ones(128)})
        with pytest.raises(ValueError, match=f"{SCALE} holds NaN or Inf"):
            llm.collective_rpc("reload_weights")
        assert offline_error(mhc_model("llama").oracle(), generate(llm)) < TOLERANCE


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({SCALE: None}, f"lacks mHC tensors: {SCALE}"),
        ({"model.layers.0.mlp.down_proj.weight": None}, "lacks tensors for model.layers.0.mlp.down_proj"),
        ({"model.layers.0.self_attn.k_proj.bias": torch.ones(64)}, "no place for the tensor .*k_proj.bias"),
    ],
)
def test_its_first_load_is_checked(folder, changes, message):
    edit_tensors(folder, changes)
    with pytest.raises(ValueError, match=message), open_llm(folder):
        pass


def test_it_is_short():
    files = [*PACKAGE.glob("*/*.py"), PACKAGE / "pyproject.toml"]
    assert sum(len(path.read_text().splitlines()) for path in files) < 60
