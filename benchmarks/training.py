"""Forward and backward together on a CPU: the seam beside torch.compile of plain torch, and a whole training step.

Prints one JSON line per result.
"""

import argparse
import itertools
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import vllm_mhc.hf  # noqa: F401
from vllm_mhc import ops
from vllm_mhc.kernels.backend import Problem, ReferenceBackend
from vllm_mhc.kernels.check import make_sample
from vllm_mhc.kernels.reference import Weights
from vllm_mhc.tools.bench.runner import device_name
from vllm_mhc.tools.bench.timing import make_timer, take_turns
from vllm_mhc.tools.convert import convert

CPU = torch.device("cpu")


def in_turn(calls, rounds):
    """Each call's seconds in each round."""
    for call in calls.values():
        call()
    return take_turns({name: make_timer(CPU, [call]) for name, call in calls.items()}, 1, rounds, 0.05)


def time_seam(hidden, tokens, rounds):
    problem = Problem(CPU, torch.bfloat16, 4, hidden)
    sample, plain = make_sample(problem, tokens), ReferenceBackend(problem)
    leaves = [tensor.requires_grad_() for tensor in (*sample[:4], *sample.weights)]
    torch.compiler.reset()
    seams = {
        "vllm_mhc": lambda *t: ops.mhc_post_pre(*t[:7], norm_weight=t[7]),
        "torch.compile": torch.compile(lambda *t: plain.post_pre(*t[:4], Weights(*t[4:]), None), dynamic=False),
    }
    seeds = [torch.randn_like(result) for result in seams["vllm_mhc"](*leaves)]

    def step(seam):
        return torch.autograd.grad(seam(*leaves), leaves, seeds)

    for ours, theirs in zip(*map(step, seams.values()), strict=True):
        if not (ours - theirs).float().norm() < 0.05 * theirs.float().norm():
            raise SystemExit(f"The gradients disagree at D={hidden}, T={tokens}")
    times = in_turn({name: partial(step, seam) for name, seam in seams.items()}, rounds)
    micros = {name: round(statistics.median(seconds) * 1e6 / tokens, 2) for name, seconds in times.items()}
    speedup = round(micros["torch.compile"] / micros["vllm_mhc"], 2)
    return {"what": "seam", "hidden": hidden, "tokens": tokens, "us_per_token": micros, "speedup": speedup}


def time_step(source, converted, dtype, rounds):
    ids = torch.randint(100, 30_000, (2, 256), generator=torch.Generator().manual_seed(0))

    def stepper(folder):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

        def step():
            model(ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    times = in_turn({"plain": stepper(source), "mhc": stepper(converted)}, rounds)
    costs = [100 * (ours / plain - 1) for ours, plain in zip(times["mhc"], times["plain"], strict=True)]
    return {
        "what": "step",
        "dtype": dtype,
        "tokens": ids.numel(),
        "plain_ms": round(statistics.median(times["plain"]) * 1e3),
        "cost_percent_quartiles": [round(cost, 1) for cost in statistics.quantiles(costs)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, nargs="*", default=[1024, 3584, 7168])
    parser.add_argument("--tokens", type=int, nargs="*", default=[256, 1024, 4096])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtypes", nargs="*", default=["bfloat16", "float32"], help="of the whole step")
    parser.add_argument("--rounds", type=int, default=5, help="a whole step gets three times as many")
    args = parser.parse_args()
    machine = {"device": device_name(CPU), "instructions": torch.backends.cpu.get_cpu_capability()}
    for hidden, tokens in itertools.product(args.hidden, args.tokens):
        print(json.dumps(time_seam(hidden, tokens, args.rounds) | machine), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        convert(args.model, converted := Path(folder, "mhc"), {})
        for dtype in args.dtypes:
            print(json.dumps(time_step(args.model, converted, dtype, 3 * args.rounds) | machine), flush=True)


if __name__ == "__main__":
    main()
