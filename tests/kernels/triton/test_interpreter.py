import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from vllm_mhc import envs, ops
from vllm_mhc.errors import BackendRefused


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_kernels_under_the_interpreter(marks):
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, str(Path(__file__).with_name("interpreted"))]
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    # A hand-over that waits for a program which has not run yet would hang.
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr


def test_cpu_tensors_are_refused_without_it(monkeypatch):
    monkeypatch.setenv(envs.BACKEND, "triton")
    with pytest.raises(BackendRefused, match="TRITON_INTERPRET=1"):
        ops.warm_up(4, 64, torch.bfloat16, "cpu")
