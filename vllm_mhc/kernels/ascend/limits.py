"""What each vendor's operators cover. Selection reads this table, and a test keeps docs/ascend.md equal to it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from vllm_mhc.configs.spec import MAX_HIDDEN
from vllm_mhc.kernels.backend import Problem

# By the name that the driver reports. The last two have no mHC operators.
_CHIPS = {
    "A2": r"Ascend910B\d",
    "A3": r"Ascend910_93",
    "950": r"Ascend950|Ascend910_95",
    "310": r"Ascend310",
    "910A": r"Ascend910(Pro|Premium)?[AB]$",
}

# Options of MhcSpec that every backend honours, as an argument or by finishing the vendor's results.
SHARED_OPTIONS = ("hc_eps", "norm_eps", "gain_eps", "post_eps", "post_scale", "mix", "transpose_res", "exit")


def chip_of(device: torch.device) -> str | None:
    """The chip's family, or None if it is unknown. Then only the start-up check can tell."""
    if device.type != "npu":
        return None
    name = torch.get_device_module(device).get_device_name(device)
    return next((chip for chip, pattern in _CHIPS.items() if re.match(pattern, name)), None)


def _one_of(values: Sequence[object]) -> str:
    if isinstance(values, range):
        return f"{values[0]} to {values[-1]}"
    return " or ".join(str(value).removeprefix("torch.") for value in values)


@dataclass(frozen=True, kw_only=True)
class Limits:
    chips: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...]
    streams: tuple[int, ...]
    iterations: Sequence[int]
    hidden_multiple: int
    max_hidden: int
    options: tuple[str, ...]  # beyond SHARED_OPTIONS

    def describe(self) -> dict[str, str]:
        return {
            "chip": _one_of(self.chips),
            "dtype": _one_of(self.dtypes),
            "n": _one_of(self.streams),
            "num_iters": _one_of(self.iterations),
            "D": f"a multiple of {self.hidden_multiple} up to {self.max_hidden}",
        }

    def objections(self, problem: Problem, chip: str | None) -> Iterator[str]:
        """Every way in which the problem lies outside these limits."""
        spec, hidden = problem.spec, problem.hidden
        facts = {
            "chip": (chip, chip is None or chip in self.chips),
            "dtype": (_one_of([problem.dtype]), problem.dtype in self.dtypes),
            "n": (problem.streams, problem.streams in self.streams),
            "num_iters": (spec.num_iters, spec.num_iters in self.iterations),
            "D": (hidden, hidden % self.hidden_multiple == 0 and hidden <= self.max_hidden),
        }
        for name, (value, is_covered) in facts.items():
            if not is_covered:
                yield f"{name} = {value}, but its ops need {self.describe()[name]}"
        for option, setting in spec.changes().items():
            if option not in (*facts, *SHARED_OPTIONS, *self.options):
                yield f"its ops cannot express {option} = {setting}"


LIMITS = {
    "cann": Limits(
        chips=("A2", "A3", "950"),
        dtypes=(torch.bfloat16, torch.float16),
        streams=(4,),
        iterations=(20,),
        hidden_multiple=128,
        max_hidden=MAX_HIDDEN,
        options=("delayed_pre",),
    ),
    # Its binding lets any D through and its kernel documents no range, so it is held to CANN's alignment.
    "vllm-ascend": Limits(
        chips=("A2", "A3", "950"),
        dtypes=(torch.bfloat16,),
        streams=(4,),
        iterations=range(1, 101),
        hidden_multiple=128,
        max_hidden=MAX_HIDDEN,
        options=("delayed_pre",),
    ),
    "torch-npu": Limits(
        chips=("950",),
        dtypes=(torch.bfloat16, torch.float16),
        streams=(4, 6, 8),
        iterations=range(1, 101),
        hidden_multiple=16,
        max_hidden=16_384,
        options=("pre_eps", "res_clamp"),
    ),
}
