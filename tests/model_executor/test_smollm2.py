"""A real model, freshly converted."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.engine import open_llm
from vllm_mhc.cli import main

pytestmark = pytest.mark.engine

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2") / "mhc"
    assert main(["convert", SOURCE, str(folder)]) == 0
    return folder


def test_fp32_gives_the_greedy_tokens_of_the_original(converted):
    from vllm import SamplingParams

    chats = [[{"role": "user", "content": text}] for text in ("Why is the sky blue?", "Write a loop in Python.")]
    with open_llm(converted, max_model_len=256) as llm:
        results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=32), use_tqdm=False)
    original = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    for result in results:
        prompt, generated = result.prompt_token_ids, list(result.outputs[0].token_ids)
        greedy = original(torch.tensor([prompt + generated])).logits[0, len(prompt) - 1 : -1].argmax(-1)
        assert generated == greedy.tolist()


def test_the_offline_example_in_bf16(converted):
    command = [sys.executable, EXAMPLES / "offline_batch.py", converted, "--enforce-eager"]
    assert "The capital of France is Paris" in subprocess.check_output(command, text=True)


@pytest.mark.slow
def test_the_demo():
    output = subprocess.check_output([sys.executable, EXAMPLES / "demo.py"], text=True)
    assert "Using mHC backend" in output
    assert "Paris" in output.rpartition("known for?")[2]
