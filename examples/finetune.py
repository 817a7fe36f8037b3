"""Give SmolLM2 mHC residuals, train only those on a short text, verify the result and serve it.

    VLLM_MHC_CPU_HOST=1 python examples/finetune.py OUTPUT    # with a GPU, leave out the variable

It takes a few minutes on a CPU. The model ends up in OUTPUT/tuned.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import vllm_mhc.hf  # noqa: F401  (registers mHC checkpoints with the Auto classes)
from vllm_mhc.cli import main as vllm_mhc_command
from vllm_mhc.tools.convert import convert

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_suffix(".txt")
PROMPT = "The lighthouse of Vellmark"
EPOCHS = 10
LEARNING_RATE = 4e-3


@torch.no_grad()
def report(stage, model, paragraphs):
    """Print the loss, and how far the streams that enter the last layer are from their mean."""
    outputs = [model(ids, labels=ids, output_hidden_states=True) for ids in paragraphs]
    loss = torch.stack([output.loss for output in outputs]).mean()
    streams = torch.cat([output.hidden_states[-2][0] for output in outputs])  # (tokens, n, D)
    spread = (streams - streams.mean(1, keepdim=True)).norm(dim=(1, 2)) / streams.norm(dim=(1, 2))
    print(f"{stage}: loss {loss:.3f}, stream spread {spread.mean():.4f}", flush=True)


def train(source, dest):
    tokenizer = AutoTokenizer.from_pretrained(source)
    paragraphs = [tokenizer(text, return_tensors="pt").input_ids for text in TEXT.read_text("utf-8").split("\n\n")]
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    parameters = [parameter.requires_grad_() for parameter in model.mhc_parameters().values()]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE)

    report("Before", model, paragraphs)
    for epoch in range(1, EPOCHS + 1):
        for ids in paragraphs:
            model(ids, labels=ids, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        print(f"Epoch {epoch} of {EPOCHS}", flush=True)
    report("After", model, paragraphs)

    model.save_pretrained(dest)
    tokenizer.save_pretrained(dest)


def serve(model):
    from vllm import LLM, SamplingParams

    llm = LLM(str(model), dtype="float32", max_model_len=256, enforce_eager=True)
    answer = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=12))[0].outputs[0].text
    print(f"Served: {PROMPT}{answer}")
    print(f"To serve it over HTTP: vllm serve {model} --plugin mhc")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="a folder for the converted and tuned models")
    output = parser.parse_args().output
    converted, tuned = output / "converted", output / "tuned"
    if converted.exists() or tuned.exists():
        parser.error(f"{output} already holds a model; choose another folder")

    convert(MODEL, converted)
    train(converted, tuned)
    if status := vllm_mhc_command(["verify", str(tuned), "--engine-args", '{"enforce_eager": true}']):
        sys.exit(status)
    serve(tuned)


if __name__ == "__main__":
    main()
