"""Hold what vLLM serves against transformers on the reference kernels, or against saved logprobs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import vllm_mhc.hf  # noqa: F401
from vllm_mhc import envs
from vllm_mhc.configs.backbones import ARCHITECTURES
from vllm_mhc.errors import CheckpointError
from vllm_mhc.tools.source import Source
from vllm_mhc.tools.verify.agreement import TOLERANCES, Measure, Position, compare
from vllm_mhc.tools.verify.samples import PROMPTS, read_prompts, read_saved
from vllm_mhc.tools.verify.served import Served, run_vllm

NEW_TOKENS = 16


class Report(NamedTuple):
    backend: str
    dtype: str
    positions: int
    measures: list[Measure]

    @property
    def passed(self) -> bool:
        return all(measure.passed for measure in self.measures)


def verify(
    model: str,
    *,
    prompts: Path | None = None,
    against: Path | None = None,
    dtype: str = "auto",
    engine_args: Mapping[str, Any] | None = None,
    device_map: str | None = None,
) -> Report:
    """`engine_args` go to vLLM's `LLM`, and `device_map` to transformers."""
    config = _load_config(model)
    if dtype == "auto":
        # Saved logprobs test the maths, whose faults half precision can hide; prompts test the kernels as served.
        dtype = "float32" if against else _stored_dtype(config)
    if "dtype" in (engine_args := engine_args or {}):
        raise ValueError("give the dtype with --dtype, so that both sides and the tolerances follow it")
    engine_args = {**engine_args, "dtype": dtype}
    if against:
        saved = read_saved(against, config.vocab_size)
        served = run_vllm(model, [sample.token_ids for sample in saved], 0, engine_args)
        expected = [position for sample in saved for position in sample.positions]
    else:
        served = run_vllm(model, _tokenise(model, config, prompts), NEW_TOKENS, engine_args)
        expected = _run_transformers(model, served, dtype, device_map)
    positions = [position for sequence in served.positions for position in sequence]
    return Report(served.backend, dtype, len(positions), compare(expected, positions, dtype))


def _load_config(model: str) -> Any:
    if (model_type := str(Source(model).config.get("model_type"))) not in ARCHITECTURES:
        raise CheckpointError(
            f"{model} has model_type {model_type!r}; verify takes {', '.join(ARCHITECTURES)}. "
            "`vllm-mhc convert` makes such a checkpoint"
        )
    config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    config.mhc_layout()  # a bad option is found now, and not after an engine has started
    return config


def _stored_dtype(config: Any) -> str:
    dtype = str(config.dtype or "float32").removeprefix("torch.")
    if dtype not in TOLERANCES:
        raise CheckpointError(f"config.json: dtype is {dtype}; pass --dtype with one of {', '.join(TOLERANCES)}")
    return dtype


def _tokenise(model: str, config: Any, prompts: Path | None) -> list[list[int]]:
    texts = read_prompts(prompts) if prompts else list(PROMPTS)
    token_ids = AutoTokenizer.from_pretrained(model, trust_remote_code=False)(texts).input_ids
    if not all(token_ids):
        raise CheckpointError(f"the tokenizer of {model} gives no tokens for a prompt; are its files missing?")
    # Only our own prompts are cut to fit. vLLM refuses a user's that is too long.
    return token_ids if prompts else [ids[: config.max_position_embeddings - NEW_TOKENS] for ids in token_ids]


@torch.no_grad()
def _run_transformers(model: str, served: Served, dtype: str, device_map: str | None) -> list[Position]:
    """Score the sequences that vLLM produced, at the tokens that it listed."""
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, device_map=device_map, trust_remote_code=False)
    expected = []
    with mock.patch.dict(os.environ, {envs.BACKEND: "reference"}):
        for sequence, positions in zip(served.sequences, served.positions, strict=True):
            logits = network(torch.tensor([sequence[:-1]], device=network.device), use_cache=False).logits[0]
            for row, position in zip(logits, positions, strict=True):
                tokens = list(position.logprobs)
                logprobs = row.float().log_softmax(-1)[tokens].tolist()
                expected.append(Position(position.token, dict(zip(tokens, logprobs, strict=True)), int(row.argmax())))
    return expected
