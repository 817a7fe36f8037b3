import itertools

import pytest
import torch
import triton

from tests.kernels.triton.offline import chip_of, problem
from vllm_mhc.cli.bench import ACCELERATOR_HIDDEN
from vllm_mhc.errors import BackendError
from vllm_mhc.kernels.triton import table


@pytest.mark.parametrize("arch", [75, 80, 89, 90, 100, "Ascend910B3", "Ascend950PR_9579"])
def test_every_problem_gets_valid_launches(arch):
    sizes = (1, 15, 33, 576, 4096, 8200, 40_000, 65_536)
    for hidden, streams, dtype in itertools.product(sizes, range(2, 9), (torch.bfloat16, torch.float32)):
        launches = chip_of(arch, problem(hidden, streams, dtype)).launches
        assert launches[-1].max_tokens == table.ANY_TOKENS
        for launch in launches:
            table.validate(launch)
            assert triton.cdiv(hidden, launch.chunk) <= table.MAX_SPLITS


@pytest.mark.parametrize("hidden", ACCELERATOR_HIDDEN)
def test_prefill_is_one_launch_with_scratch_under_5_percent(hidden):
    launch = table.pick(chip_of(90, problem(hidden)).launches, 1024)
    assert launch.lag
    assert triton.cdiv(hidden, launch.chunk) * 25 * 4 + 4 / launch.tile < 0.05 * 4 * hidden * 2


def test_unknown_cards_get_no_hand_over_and_no_overlap():
    chip = chip_of(130, problem())
    assert not chip.overlap
    assert not any(launch.lag for launch in chip.launches)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block": 48}, "block is 48; expected a power of two"),
        ({"chunk": 96}, "chunk is 96; expected a multiple of block, 64"),
        ({"mix_group": 32}, "tile is 16; expected at least group and mix_group, 32"),
        ({"lag": -1}, "lag is -1"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(BackendError, match=message):
        table.validate(chip_of(90, problem()).launches[0]._replace(**changes))
