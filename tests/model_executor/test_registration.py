import subprocess
import sys

import pytest

import tests.support.engine  # noqa: F401  (it chooses the platform)
from vllm_mhc.model_executor import plugin
from vllm_mhc.model_executor.architectures import MODEL_CLASSES


def test_registering_imports_next_to_nothing():
    code = """
import sys
from vllm.engine.arg_utils import EngineArgs
from vllm import ModelRegistry
import vllm_mhc

before = set(sys.modules)
vllm_mhc.register()
print("imported:", *set(sys.modules) - before)
"""
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).rpartition("imported:")[2].split()
    assert "vllm_mhc.model_executor.plugin" in imported
    assert not [name for name in imported if name.startswith(("numba", "triton", "torch", "transformers"))]
    assert not [name for name in imported if name.startswith(("vllm_mhc.kernels", "vllm_mhc.ops"))]


def test_vllm_knows_our_architectures_and_variables(monkeypatch):
    from vllm import ModelRegistry, envs
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    assert set(MODEL_CLASSES) <= set(ModelRegistry.get_supported_archs())
    monkeypatch.setenv("VLLM_MHC_BACKEND", "reference")
    assert envs.environment_variables["VLLM_MHC_BACKEND"]() == "reference"


@pytest.mark.parametrize(("broken", "outcome"), [(False, "vllm-mhc verify"), (True, "mHC models will not load")])
def test_an_untested_version_gets_one_message_and_never_an_error(monkeypatch, mhc_log, broken, outcome):
    monkeypatch.setattr("vllm.__version__", "0.99.1")
    if broken:
        monkeypatch.delattr("vllm.envs.environment_variables")
    plugin.register()
    plugin.register()
    (message,) = mhc_log.messages
    assert "not 0.99.1" in message
    assert outcome in message
