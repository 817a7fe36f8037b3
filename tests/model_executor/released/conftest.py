import sys
from unittest import mock

import pytest

import tests.support.engine  # noqa: F401  (chooses the platform)
from tests.model_executor.released.fixtures import op_calls, restore_vllm, take_over  # noqa: F401


@pytest.fixture
def vllm_context(monkeypatch):
    """What vLLM's layers expect around them: a current config, and the rank of a lone worker."""
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state

    monkeypatch.setattr(parallel_state, "_TP", mock.Mock(world_size=1, rank_in_group=0))
    with set_current_vllm_config(VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["none"]))):
        yield


@pytest.fixture
def stand_in_rocm(monkeypatch):
    """vLLM's ROCm module asks the driver for its card on import. This one answers no to every question."""
    module = mock.Mock(spec=None)
    for name in ("on_gfx9", "on_gfx942", "on_gfx950", "on_gfx1x", "on_gfx1250", "on_mi3xx"):
        getattr(module, name).return_value = False
    monkeypatch.setitem(sys.modules, "vllm.platforms.rocm", module)
