"""Everything but the usual seam, on a CPU, beside vLLM's C++ ops where they run and torch.compile of the reference."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import torch
from peers import vllm_cpu

from vllm_mhc.kernels.backend import Problem
from vllm_mhc.ops import MhcSpec
from vllm_mhc.tools.bench.case import Case
from vllm_mhc.tools.bench.implementations import COMPILED, OURS, PLAIN, by_name
from vllm_mhc.tools.bench.runner import run_case

XING = MhcSpec(pre_eps=0, sinkhorn_start="exp", res_clamp=(-30, 30), transpose_res=False)
CORNERS = {
    "pre": {"op": "mhc_pre"},
    "post": {"op": "mhc_post"},
    "head": {"op": "mhc_head"},
    "fp16": {"dtype": torch.float16},
    "fp32": {"dtype": torch.float32},
    "n = 2": {"streams": 2},
    "n = 8": {"streams": 8},
    "D = 4099": {"hidden": 4099},
    "strided": {"strided": True},
    "one thread": {"threads": 1},
    # Between them, every option of MhcSpec that a kernel sees.
    "Xing4.0": {"spec": XING},
    "HY-V4": {"spec": MhcSpec(mix="identity", post_eps=1e-6, post_scale=1.5)},
    "DeepSeek-V4.1": {"spec": MhcSpec(delayed_pre=True, norm_eps=1e-20, gain_eps=1e-6)},
}


def with_strided_streams(prepare):
    """Streams laid out (n, T, D). Even one token is strided then, as each row is padded."""

    def prepare_strided(case, sample):
        padded = torch.nn.functional.pad(sample.x.transpose(0, 1), (0, 64)).contiguous()
        return prepare(case, sample._replace(x=padded[..., :-64].transpose(0, 1)))

    return prepare_strided


def run_corner(tokens, op="mhc_post_pre", threads=None, strided=False, **changes):
    problem = replace(Problem(torch.device("cpu"), torch.bfloat16, 4, 4096), **changes)
    implementations = {name: by_name(name) for name in (OURS, PLAIN, COMPILED)}
    if strided:
        implementations = {name: with_strided_streams(prepare) for name, prepare in implementations.items()}
    elif "spec" not in changes:
        implementations[vllm_cpu.NAME] = vllm_cpu.prepare
    usual_threads = torch.get_num_threads()
    torch.set_num_threads(threads or usual_threads)
    outcome = run_case(Case(op, problem, tokens), implementations, rounds=7)
    torch.set_num_threads(usual_threads)
    if outcome.failed:
        raise SystemExit(outcome.failed)
    return outcome.rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corners", nargs="+", choices=CORNERS, default=list(CORNERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 200])
    parser.add_argument("--output", type=Path, required=True, help="append a line of JSON per result")
    args = parser.parse_args()
    for corner in args.corners:
        for tokens in args.tokens:
            rows = run_corner(tokens, **CORNERS[corner])
            print(f"{corner}, T={tokens}:", {row["impl"]: row["us"] for row in rows}, flush=True)
            with args.output.open("a") as output:
                output.writelines(json.dumps({"corner": corner, **row}) + "\n" for row in rows)
