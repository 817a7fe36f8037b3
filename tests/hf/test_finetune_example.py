import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.engine import ENVIRONMENT

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"


@pytest.mark.slow
@pytest.mark.engine
def test_the_example_learns_verifies_and_serves(tmp_path):
    result = subprocess.run(
        [sys.executable, EXAMPLE, tmp_path], env={**os.environ, **ENVIRONMENT}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    stages = re.findall(r"loss (\S+), stream spread (\S+)", result.stdout)
    (loss_before, spread_before), (loss_after, spread_after) = (map(float, stage) for stage in stages)
    assert loss_after < 0.7 * loss_before
    assert spread_before == 0
    assert spread_after > 0.01
    assert "PASS" in result.stdout
    assert re.search("Served: .*northern cliff", result.stdout)
