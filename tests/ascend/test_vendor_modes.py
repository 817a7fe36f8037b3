"""vllm-ascend's parallel modes: FlashComm1 shards the streams, and two modes that would bypass them are refused."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.ascend.sharded_rank import LENGTHS, run
from tests.support.mhc_models import save_mhc_model
from vllm_mhc import envs
from vllm_mhc.errors import CheckpointError

LAYERS = 3


def test_under_flashcomm1_each_rank_holds_its_share_of_the_tokens(npu_worker, monkeypatch, tmp_path):
    monkeypatch.setenv(envs.BACKEND, "reference")
    checkpoint = save_mhc_model("qwen3_moe", tmp_path, mlp_only_layers=[0]).folder
    command = [sys.executable, "-m", "tests.ascend.sharded_rank"]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}}
    ranks = [subprocess.Popen([*command, str(rank), tmp_path, checkpoint], **options) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    alone = run(*npu_worker.load(checkpoint, enforce_eager=True))
    for rank in range(2):
        results, all_reduces = torch.load(tmp_path / f"rank{rank}.pt")
        assert all_reduces == len(LENGTHS)  # the embedding's, and none after a block
        for length, (hidden_states, rows), (expected, _) in zip(LENGTHS, results, alone, strict=True):
            assert rows == [(length + 1) // 2] * 2 * LAYERS
            torch.testing.assert_close(hidden_states, expected, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("drafts", "flashcomm", "mode"), [("eagle3", False, "eagle3 speculative decoding"), (None, True, "FlashComm1")]
)
def test_modes_of_the_first_runner_that_bypass_the_streams_are_refused(npu_worker, tmp_path, drafts, flashcomm, mode):
    from vllm_mhc.model_executor.vendor_modes import refuse_vendor_modes

    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "distributed_executor_backend": "mp"}
    config = npu_worker.engine_config(
        save_mhc_model("qwen3_moe", tmp_path).folder,
        pipeline_parallel_size=2,
        additional_config={"enable_flashcomm1": flashcomm},
        **options,
    )
    if not flashcomm:
        refuse_vendor_modes(config)
    config.speculative_config = drafts and SimpleNamespace(method=drafts)
    if version("vllm-ascend").startswith("0.30"):
        with pytest.raises(CheckpointError, match=f"does not support {mode} with pipeline parallelism"):
            refuse_vendor_modes(config)
    else:  # which has no such runner
        refuse_vendor_modes(config)
