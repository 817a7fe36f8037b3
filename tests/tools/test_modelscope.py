"""With VLLM_USE_MODELSCOPE, every command takes a hub name to ModelScope, for which a local folder stands in."""

import json
import shutil
import sys
from fnmatch import fnmatch
from types import SimpleNamespace

import pytest

from vllm_mhc.cli import main
from vllm_mhc.tools.verify import comparison


@pytest.fixture
def repos(tmp_path, monkeypatch):
    """Folders by their names on the hub."""
    repos = {}

    def snapshot_download_stand_in(model_id, revision=None, allow_patterns=None):
        assert revision is None
        (cache := tmp_path / "cache" / model_id).mkdir(parents=True, exist_ok=True)
        for path in repos[model_id].iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    monkeypatch.setitem(sys.modules, "modelscope", SimpleNamespace(snapshot_download=snapshot_download_stand_in))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("Hugging Face was asked"))
    return repos


@pytest.mark.usefixtures("reference_backend")
def test_convert_doctor_and_verify(repos, source, dest, tmp_path, monkeypatch, capfd):
    repos |= {"org/plain": source, "org/mhc": dest}
    assert main(["convert", "org/plain", str(dest), "--streams", "3"]) == 0
    capfd.readouterr()
    assert main(["doctor", "org/mhc", "--json"]) == 0
    assert "n=3, D=128" in json.loads(capfd.readouterr().out)["problem"]

    def stop_at_the_engine(model, *_):
        raise ValueError(f"the engine would serve {model}")

    monkeypatch.setattr(comparison, "run_vllm", stop_at_the_engine)
    assert main(["verify", "org/mhc", "--against", "org/plain"]) == 1
    assert f"would serve {tmp_path}/cache/org/mhc" in capfd.readouterr().err
    assert len(list(tmp_path.glob("cache/org/*/*.safetensors"))) == 3


def test_a_missing_package_is_named(repos, dest, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "modelscope", None)
    assert main(["convert", "org/plain", str(dest)]) == 1
    assert "modelscope could not fetch it: import of modelscope" in capsys.readouterr().err
