"""Stand-ins for attention and MoE, so that the released models' real layers run on a CPU."""

import torch
from torch import nn


def attend(x):
    return torch.tanh(x.roll(1, -1))


def feed_forward(x):
    return torch.sin(x.flip(-1))


class _StandIn(nn.Module):
    """Built and called with whatever its original takes. Its input is the one floating-point tensor in the call."""

    def __init__(self, *_, **__):
        super().__init__()

    def forward(self, *args, hidden_states_fp32=None, **kwargs):  # vllm-ascend 0.30 gives its router a second copy
        (x,) = (t for t in (*args, *kwargs.values()) if isinstance(t, torch.Tensor) and t.is_floating_point())
        return self.function(x)


class StandInAttention(_StandIn):
    function = staticmethod(attend)


class StandInMoE(_StandIn):
    function = staticmethod(feed_forward)
    is_fused_shared_expert_enabled = False


def randomize(module):
    """Unit-variance logits and lopsided biases, so that a swapped or transposed mix shows."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name or "scale" in name:
            noise = 1 + 0.2 * noise
        elif parameter.dim() == 2 and "embed" not in name:
            noise /= parameter.shape[1] ** 0.5
        parameter.data.copy_(noise)
    return module


class StandInsInWorker:
    """For --worker-extension-cls, which is how a test reaches into a spawned worker before it builds its model."""

    def init_worker_extension(self):
        from vllm.models.deepseek_v4.cpu import model

        model.DeepseekV4CPUAttention, model.DeepseekV4MoE = StandInAttention, StandInMoE
