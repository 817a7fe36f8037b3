"""A stand-in for a GPU or NPU: CPU tensors, recorded graphs, and a clock on which every launch takes 3 ms."""

from types import SimpleNamespace

import torch

from tests.ascend.recorded_graph import RecordedGraph, capture
from vllm_mhc.tools import devices


def stand_in_accelerator(monkeypatch, kind):
    clock = SimpleNamespace(ms=0)

    class Device(str):
        """To torch it is the string "cpu"."""

        type = kind

    class Graph(RecordedGraph):
        def replay(self):
            super().replay()
            clock.ms += 3 * len(self.tape)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.recorded = clock.ms

        def synchronize(self):
            self.finished = self.recorded

        def elapsed_time(self, end):
            return end.finished - self.recorded

    # Only names that torch.cuda has, so that a misspelt one fails here too.
    shared = {"graph": capture, "Event": Event, "get_device_name": lambda _device: f"stand-in {kind}"}
    assert all(hasattr(torch.cuda, name) for name in shared)
    api = SimpleNamespace(**shared, **{{"cuda": "CUDAGraph", "npu": "NPUGraph"}[kind]: Graph})
    monkeypatch.setattr(torch, "get_device_module", lambda _device: api)
    monkeypatch.setattr(devices, "find_device", lambda _kind: Device("cpu"))
