"""Check that vLLM serves the model that was trained.

Runs the same tokens through vLLM on the selected kernels, then through transformers on the reference: first in
float32, then in the dtype that vLLM serves. Exits with status 1 if they disagree. With --against, the source model
or logprobs saved by training code are the other side.
"""

import argparse
from pathlib import Path

from vllm_mhc.cli.signals import unwind_on_termination
from vllm_mhc.tools.json_text import parse_object
from vllm_mhc.tools.verify.agreement import TOLERANCES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an mHC checkpoint: a folder or a hub name")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="UTF-8 text, one prompt a line")
    parser.add_argument(
        "--against",
        metavar="SOURCE|FILE",
        help="the model that MODEL was converted from (a folder or a hub name), or JSON Lines of "
        '{"token_ids": [...], "logprobs": [...]}, with one logprob for each token after the first',
    )
    parser.add_argument(
        "--dtype",
        choices=("auto", *TOLERANCES),
        default="auto",
        help="run in this dtype alone (default: in float32, by far the sharpest check, and then in vLLM's choice)",
    )
    parser.add_argument(
        "--engine-args", default="{}", metavar="JSON", help="""for vLLM's LLM, such as '{"tensor_parallel_size": 2}'"""
    )
    parser.add_argument("--device-map", help="where transformers runs, such as auto or cuda:0 (default: the CPU)")


def run(args: argparse.Namespace) -> int:
    engine_args = parse_object(args.engine_args, "--engine-args")
    from vllm_mhc.tools.verify.comparison import is_logprobs_file, verify

    with unwind_on_termination():
        report = verify(
            args.model,
            prompts=args.prompts,
            against=args.against,
            dtype=args.dtype,
            engine_args=engine_args,
            device_map=args.device_map,
        )
    for check in report.checks:
        other = args.against or "transformers (reference backend)"
        print(f"vLLM ({check.backend} backend) against {other}, {check.dtype}, {check.positions} tokens")
        for measure in check.measures:
            limit = f"{'at least' if measure.is_minimum else 'at most'} {measure.limit:g}"
            print(f"  {measure.name:<24}{measure.value:>10.3g}   {limit:<15}{'ok' if measure.passed else 'FAILED'}")
    for size, key in report.windows:
        reach = "reaches past" if report.longest > size else "DOES NOT reach past"
        print(f"The longest sequence, of {report.longest} tokens, {reach} {key} = {size}.")
    dtypes = [check.dtype for check in report.checks]
    if not report.passed:
        print(f"FAIL: they disagree in {dtypes[-1]}.")
        if args.against and is_logprobs_file(args.against):
            print("If the file was computed in another dtype, pass it as --dtype. Else check hc_transpose_res first.")
        return 1
    unreached = any(window.size >= report.longest for window in report.windows)
    print(f"PASS: they agree in {' and '.join(dtypes)}{f', up to {report.longest} tokens' if unreached else ''}.")
    if "float32" not in dtypes:
        print(f"The maths is unchecked: rounding in {dtypes[0]} hides faults that --dtype float32 finds.")
    return 0
