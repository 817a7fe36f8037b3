"""CUDA and ACL graphs, under one name."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Results = TypeVar("Results")

# By device type: the graph class in its torch module.
GRAPH_CLASSES = {"cuda": "CUDAGraph", "npu": "NPUGraph"}


def replay_on(values: Sequence[Tensor], buffers: Sequence[Tensor], run: Callable[[], Results]) -> Results:
    """Capture `run`, which reads `buffers`, and return what a replay gives once they hold `values`."""
    device = buffers[0].device
    api = torch.get_device_module(device)
    graph = getattr(api, GRAPH_CLASSES[device.type])()
    with api.graph(graph):
        results = run()
    for buffer, value in zip(buffers, values, strict=True):
        buffer.copy_(value)
    graph.replay()
    api.synchronize(device)  # before the graph is freed
    return results
