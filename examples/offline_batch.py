"""Complete a batch of prompts with `LLM.generate`. A checkpoint from `vllm-mhc convert` needs no flag."""

import argparse

from vllm import LLM, SamplingParams

PROMPTS = ["The capital of France is", "Water freezes at a temperature of", "def fibonacci(n):"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--enforce-eager", action="store_true", help="skip torch.compile, to start sooner")
    args = parser.parse_args()

    llm = LLM(args.model, max_model_len=256, enforce_eager=args.enforce_eager)
    for result in llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=16)):
        print(repr(result.prompt + result.outputs[0].text))
