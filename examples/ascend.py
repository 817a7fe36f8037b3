"""Give a model four mHC streams and run it on an Ascend NPU, under ACL graphs. Needs a vllm-ascend environment.

The vendors' operators take bf16 and a hidden size that is a multiple of 128. The log line "Using mHC backend"
names the one in use.
"""

import argparse
import tempfile
from pathlib import Path

from vllm import LLM, SamplingParams

import vllm_mhc
from vllm_mhc.tools.convert import convert

PROMPTS = ["The capital of France is", "Water freezes at a temperature of", "def fibonacci(n):"]
GRAPH_MODES = ("FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "FULL", "PIECEWISE", "NONE")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="Qwen/Qwen3-0.6B", help="a plain model (default: %(default)s)")
    parser.add_argument("--graph-mode", choices=GRAPH_MODES, default=GRAPH_MODES[0], help="default: %(default)s")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "mhc"
        convert(args.source, model, {"hc_mult": 4})
        vllm_mhc.enable()
        graphs = {"cudagraph_mode": args.graph_mode}
        llm = LLM(str(model), dtype="bfloat16", max_model_len=256, max_num_seqs=8, compilation_config=graphs)
        for result in llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=16)):
            print(repr(result.prompt + result.outputs[0].text))
