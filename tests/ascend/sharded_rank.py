"""One of two tensor-parallel ranks under FlashComm1, over the stand-in worker. It saves what it computed."""

import sys
from pathlib import Path
from unittest import mock

import torch

from tests.ascend.vendor_stand_ins import cpu_bodies
from tests.ascend.worker_stand_in import start_worker
from vllm_mhc.nn import HyperConnection

LENGTHS = (1, 7, 8)


def run(config, model):
    """For each length: the hidden states, and the rows of streams that each seam saw."""
    from vllm.forward_context import set_forward_context

    rows, results = [], []
    for module in model.modules():
        if isinstance(module, HyperConnection):
            module.register_forward_hook(lambda _module, _inputs, output: rows.append(len(output[0].before_post)))
    for length in LENGTHS:
        with torch.inference_mode(), set_forward_context(None, config, length):
            results.append((model(torch.arange(10, 10 + length), torch.arange(length)), rows.copy()))
        rows.clear()
    return results


if __name__ == "__main__":
    rank, folder, checkpoint = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "distributed_executor_backend": "mp"}
    with cpu_bodies(), start_worker(folder, rank) as worker:
        loaded = worker.load(checkpoint, enforce_eager=True, additional_config={"enable_flashcomm1": True}, **options)
        with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as all_reduce:
            torch.save((run(*loaded), all_reduce.call_count), folder / f"rank{rank}.pt")
