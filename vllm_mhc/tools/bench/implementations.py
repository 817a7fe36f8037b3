"""What can be timed: our operators, single backends, two yardsticks, and peers loaded from files.

An implementation is a function `prepare(case, sample)`. It does whatever is done once per model, such as packing
weights, and returns the call to time. That call returns a sequence of what our operator returns, in the same order,
with `h_in` normalised by `sample.weights.norm_weight`. To be skipped, `prepare` raises BackendMissing,
BackendRefused or ImportError.
A peer that cannot normalise is timed without; its call then has a `with_norm` attribute, which is checked instead.
"""

import itertools
import runpy
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_mhc import ops
from vllm_mhc.kernels import selection
from vllm_mhc.kernels.backend import Backend, Problem, ReferenceBackend
from vllm_mhc.kernels.check import Sample
from vllm_mhc.tools.bench.case import Case

Call = Callable[[], Sequence[Tensor]]
Prepare = Callable[[Case, Sample], Call]

OURS, COPY, COMPILED = "vllm_mhc", "copy", "torch.compile"


def _public_ops(case: Case, s: Sample) -> Call:
    """As a user calls them: validation, dispatch and allocation included."""
    problem, spec, update = case.problem, case.problem.spec, (s.x, s.h_res, s.h_out, s.h_post)
    choice = selection.choose(s.x.device, problem.dtype, problem.streams, problem.hidden, spec.key)
    for name, error in choice.failures.items():  # serving moves on to the next backend, but a benchmark must not
        raise type(error)(f"backend {name}: {error}")
    phi, alpha, bias, gain = s.weights
    options: dict[str, Any] = {"norm_weight": gain, "spec": spec, "pre_mix": s.pre_mix}
    calls: dict[str, Call] = {
        "mhc_post_pre": partial(ops.mhc_post_pre, *update, phi, alpha, bias, **options),
        "mhc_pre": partial(ops.mhc_pre_sinkhorn, s.x, phi, alpha, bias, **options),
        "mhc_post": lambda: [ops.mhc_post(*update, spec=spec)],
        "mhc_head": lambda: [ops.mhc_head(s.x, *s.head_weights[:3], spec=spec)],
    }
    return calls[case.op]


def _copy(case: Case, _sample: Sample) -> Call:
    """The floor: a plain copy that moves the least bytes that the operator can."""
    source = torch.randint(256, (case.least_bytes // 2,), dtype=torch.uint8, device=case.problem.device)
    return lambda: [source.clone()]


@lru_cache(maxsize=1)
def _compile(case: Case) -> Callable[[Sample], Sequence[Tensor]]:
    torch.compiler.reset()  # or Dynamo stops compiling after a few shapes
    backend = ReferenceBackend(case.problem)
    return torch.compile(lambda sample: case.call(backend, sample), fullgraph=True, dynamic=False)


def _compiled(case: Case, sample: Sample) -> Call:
    return partial(_compile(case), sample)


def _from_backend(build: Callable[[Problem], Backend]) -> Prepare:
    build = cache(build)
    return lambda case, sample: partial(case.call, build(case.problem), sample)


def by_name(name: str) -> Prepare:
    built_in: dict[str, Prepare] = {OURS: _public_ops, COPY: _copy, COMPILED: _compiled}
    if name in selection.BACKENDS:
        return _from_backend(partial(selection.checked_backend, name))
    if name not in built_in:
        raise ValueError(f"--impl has {name!r}; expected any of {', '.join([*built_in, *selection.BACKENDS])}")
    return built_in[name]


def default_names(device: torch.device) -> list[str]:
    if device.type == "npu":
        return [OURS, *selection.PREFERENCE["npu"], COPY]
    return [OURS, COMPILED, COPY]


def load_peer(path: Path) -> tuple[str, Prepare]:
    """A peer is a Python file that defines `NAME` and `prepare`."""
    module = runpy.run_path(str(path))
    if not {"NAME", "prepare"} <= module.keys():
        raise ValueError(f"{path} is not a peer: it must define NAME and prepare(case, sample)")
    return module["NAME"], module["prepare"]


def _with_launch(changes: dict[str, int]) -> Prepare:
    from vllm_mhc.kernels.triton.backend import TritonBackend, find_chip
    from vllm_mhc.kernels.triton.table import Launch, pick

    if unknown := changes.keys() - Launch._fields:
        raise ValueError(f"--launch has {', '.join(sorted(unknown))}; expected any of {', '.join(Launch._fields)}")
    build = cache(TritonBackend)

    def prepare(case: Case, sample: Sample) -> Call:
        launch = pick(find_chip(case.problem).launches, case.tokens)._replace(**changes)
        return partial(case.call, build(case.problem, (launch,)), sample)

    return prepare


def launch_trials(text: str) -> dict[str, Prepare]:
    """`tile=16/32,warps=8` gives two implementations: the Triton backend with those settings changed."""
    try:
        settings = [setting.split("=") for setting in text.split(",")]
        choices = [[(name, int(value)) for value in values.split("/")] for name, values in settings]
    except ValueError:
        raise ValueError(f"--launch is {text!r}; expected settings such as tile=16/32,warps=8") from None
    return {
        "triton:" + ",".join(f"{name}={value}" for name, value in trial): _with_launch(dict(trial))
        for trial in itertools.product(*choices)
    }
