"""Score token sequences in vLLM, in a process of its own, whose exit is sure to free the device."""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from vllm_mhc.errors import BackendError
from vllm_mhc.tools.verify.agreement import Position

TOP_K = 20  # the most that vLLM returns by default


class Served(NamedTuple):
    backend: str
    sequences: list[list[int]]  # each prompt with its continuation
    positions: list[list[Position]]


def run_vllm(model: str, prompts: list[list[int]], new_tokens: int, engine_args: Mapping[str, Any]) -> Served:
    """Score each prompt and `new_tokens` greedy tokens after it, which go through the decode path."""
    if find_spec("vllm") is None:
        raise BackendError("vLLM is not installed; install vllm-mhc[vllm]")
    with TemporaryDirectory() as folder:
        job, result = Path(folder, "job"), Path(folder, "result")
        job.write_bytes(pickle.dumps((model, prompts, new_tokens, engine_args)))
        status = subprocess.run(
            [sys.executable, "-c", f"import sys, {__name__} as served; served.main(*sys.argv[1:])", job, result],
            env={**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
            stdout=2,  # vLLM logs to stdout, which is for the report
            check=False,
        ).returncode
        outcome = pickle.loads(result.read_bytes()) if result.exists() else f"it exited with status {status}"
    if isinstance(outcome, str):
        raise BackendError(f"vLLM could not run {model}: {outcome}")
    return outcome


def main(job: str, result: str) -> None:
    try:
        outcome = _score(*pickle.loads(Path(job).read_bytes()))
    except Exception as error:
        Path(result).write_bytes(pickle.dumps(f"{type(error).__name__}: {error}"))
        raise
    Path(result).write_bytes(pickle.dumps(outcome))


def _score(model: str, prompts: list[list[int]], new_tokens: int, engine_args: Mapping[str, Any]) -> Served:
    from vllm import LLM, SamplingParams

    max_tokens = max(new_tokens, 1)
    sizes = {"max_model_len": max(map(len, prompts)) + max_tokens, "max_num_seqs": 8}
    llm = LLM(model, **{"skip_tokenizer_init": True, **sizes, **engine_args})
    try:
        greedy = SamplingParams(
            temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=TOP_K, prompt_logprobs=TOP_K
        )
        requests = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy)
        served = Served(llm.collective_rpc(_backend_name)[0], [], [])
    finally:
        llm.llm_engine.engine_core.shutdown()
    for prompt, request in zip(prompts, requests, strict=True):
        answer = request.outputs[0]
        sequence = [*prompt, *answer.token_ids[:new_tokens]]
        rows = [*request.prompt_logprobs[1:], *answer.logprobs[:new_tokens]]
        served.sequences.append(sequence)
        served.positions.append([_position(token, row) for token, row in zip(sequence[1:], rows, strict=True)])
    return served


def _position(token: int, row: Mapping[int, Any]) -> Position:
    logprobs = {candidate: entry.logprob for candidate, entry in row.items()}
    return Position(token, logprobs, max(logprobs, key=logprobs.__getitem__))


def _backend_name(worker: Any) -> str:
    from vllm_mhc import ops

    layout = worker.model_config.hf_config.mhc_layout()
    return ops.warm_up(layout.streams, layout.hidden, worker.model_config.dtype, worker.device, layout.spec)
