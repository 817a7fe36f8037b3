"""Check that vLLM serves the model that was trained.

Runs the same tokens through vLLM on the selected kernels, then through transformers on the reference, and exits
with status 1 if they disagree. With --against, logprobs saved by training code take the place of transformers.
"""

import argparse
from pathlib import Path

from vllm_mhc.cli.signals import unwind_on_termination
from vllm_mhc.tools.json_text import parse_object
from vllm_mhc.tools.verify.agreement import TOLERANCES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an mHC checkpoint: a folder or a hub name")
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--prompts", type=Path, metavar="FILE", help="UTF-8 text, one prompt a line")
    inputs.add_argument(
        "--against",
        type=Path,
        metavar="FILE",
        help='JSON Lines of {"token_ids": [...], "logprobs": [...]}, with one logprob for each token after the first',
    )
    parser.add_argument(
        "--dtype",
        choices=("auto", *TOLERANCES),
        default="auto",
        help="to run in (default: the checkpoint's, or float32 with --against); float32 is by far the sharpest check",
    )
    parser.add_argument(
        "--engine-args", default="{}", metavar="JSON", help="""for vLLM's LLM, such as '{"tensor_parallel_size": 2}'"""
    )
    parser.add_argument("--device-map", help="where transformers runs, such as auto or cuda:0 (default: the CPU)")


def run(args: argparse.Namespace) -> int:
    engine_args = parse_object(args.engine_args, "--engine-args")
    from vllm_mhc.tools.verify.comparison import verify

    with unwind_on_termination():
        report = verify(
            args.model,
            prompts=args.prompts,
            against=args.against,
            dtype=args.dtype,
            engine_args=engine_args,
            device_map=args.device_map,
        )
    other = args.against or "transformers (reference backend)"
    print(f"vLLM ({report.backend} backend) against {other}, {report.dtype}, {report.positions} tokens")
    for measure in report.measures:
        limit = f"{'at least' if measure.is_minimum else 'at most'} {measure.limit:g}"
        print(f"  {measure.name:<24}{measure.value:>10.3g}   {limit:<15}{'ok' if measure.passed else 'FAILED'}")
    print("PASS: they agree." if report.passed else "FAIL: they disagree.")
    if report.passed and report.dtype != "float32":
        print(f"Rounding in {report.dtype} can hide a small fault; --dtype float32 is about a hundred times sharper.")
    elif not report.passed and args.against:
        print("If the file was computed in another dtype, pass it as --dtype. Else check hc_transpose_res first.")
    return 0 if report.passed else 1
