import pytest
import torch

from tests.model_executor.parity import TOLERANCE, generate, offline_error
from tests.support.engine import open_llm

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    ("family", "model_impl"), [("llama", "vllm"), ("deepseek_v3", "vllm"), ("llama", "transformers")]
)
def test_a_layer_needs_its_weights_only_while_its_forward_runs(mhc_model, monkeypatch, family, model_impl):
    from vllm.model_executor.offloader import BaseOffloader

    class OffloaderStandIn(BaseOffloader):
        """vLLM's own need an accelerator. This wraps `forward` as they do, and leaves NaN in place of a weight."""

        def __init__(self):
            self.layers, self.evicted = [], {}

        def wrap_modules(self, modules, prefix=""):
            self.layers += modules
            for layer in self.layers:
                self.wrap(layer, layer.forward)
            return self.layers

        def wrap(self, layer, original):
            def forward(*args, **kwargs):
                layer.forward = original
                self.swap(layer)
                output = original(*args, **kwargs)
                self.swap(layer)
                layer.forward = forward
                # The prefetching offloader orders its copies by these two.
                assert isinstance(args[0], torch.Tensor)
                assert isinstance(output[0] if isinstance(output, tuple) else output, torch.Tensor)
                return output

            layer.forward = forward

        def swap(self, layer):
            for weight, other in self.evicted.get(layer, {}).items():
                weight.data, self.evicted[layer][weight] = other, weight.data

        def evict(self):
            for layer in self.layers:
                self.evicted[layer] = {weight: torch.full_like(weight, torch.nan) for weight in layer.parameters()}
                self.swap(layer)

    model, offloader = mhc_model(family), OffloaderStandIn()
    monkeypatch.setattr("vllm.v1.worker.cpu.standalone_model_runner.create_offloader", lambda _: offloader)
    with open_llm(model.folder, model_impl=model_impl) as llm:
        offloader.evict()
        assert len(offloader.evicted) == 3
        assert offline_error(model.oracle(), generate(llm)) < TOLERANCE
