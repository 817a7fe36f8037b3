"""Time the mHC work of vLLM's CPU DeepSeek-V4 layer at V4-Flash's shapes, with and without the plugin.

The layers are vLLM's own class. What the plugin leaves alone (attention, MoE, the two norms) passes its input on.
Prints one JSON line per batch size.

    python benchmarks/released.py --threads 2
"""

import argparse
import json
import os
import statistics
from functools import partial
from types import SimpleNamespace

import torch
from peers import vllm_cpu
from torch import nn

from vllm_mhc import envs, ops
from vllm_mhc.model_executor.released.packing import pack_model
from vllm_mhc.model_executor.released.takeover import take_over
from vllm_mhc.tools.bench.timing import make_timer, take_turns

FLASH = SimpleNamespace(
    architectures=["DeepseekV4ForCausalLM"],
    hidden_size=4096,
    hc_mult=4,
    hc_sinkhorn_iters=20,
    hc_eps=1e-6,
    rms_norm_eps=1e-6,
)
CONFIG = SimpleNamespace(
    model_config=SimpleNamespace(model="V4-Flash", hf_config=FLASH, hf_text_config=FLASH, dtype=torch.bfloat16),
    compilation_config=SimpleNamespace(cudagraph_mode=None),
    kernel_config=None,
    additional_config={},
)


class PassOn(nn.Module):
    def __init__(self, *_, **__):
        super().__init__()

    def forward(self, *args):
        return next(arg for arg in args if arg is not None)


def build_layers(count):
    from vllm.models.deepseek_v4.cpu import model

    model.DeepseekV4CPUAttention = model.DeepseekV4MoE = model.RMSNorm = PassOn
    layers = nn.ModuleList(model.DeepseekV4DecoderLayer(CONFIG, f"layers.{index}") for index in range(count))
    torch.manual_seed(0)
    for name, weight in layers.named_parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
        if name.endswith("_base"):  # small post gates, or blocks that pass their input on would overflow the streams
            weight[FLASH.hc_mult : 2 * FLASH.hc_mult] -= 4
    return layers


def use_torch_kernels(layers):
    for op in layers.modules():
        if hasattr(op, "forward_native"):
            op.forward = op.forward_native


def run(layers, x):
    """The loop of vLLM's DeepseekV4Model."""
    residual = post_mix = res_mix = None
    for layer in layers:
        x, residual, post_mix, res_mix = layer(x, None, None, post_mix, res_mix, residual)
    return layer.hc_post(x, residual, post_mix, res_mix) if layer.use_fused_mhc else x


def measure(stacks, tokens, args):
    x = torch.randn(tokens, FLASH.hc_mult, FLASH.hidden_size).bfloat16()
    theirs, ours = (run(layers, x).float() for layers in stacks.values())
    if not (error := (ours - theirs).norm() / theirs.norm()) < 0.02:
        raise SystemExit(f"The two paths disagree at T={tokens}: relative error {error:.3g}")
    timers = {name: make_timer(x.device, [partial(run, layers, x)]) for name, layers in stacks.items()}
    rounds = take_turns(timers, 1, args.rounds, args.seconds)
    micros = {name: statistics.median(times) * 1e6 / args.layers for name, times in rounds.items()}
    per_layer = {f"{name}_us_per_layer": round(value, 1) for name, value in micros.items()}
    return {"tokens": tokens, **per_layer, "speedup": round(micros["native"] / micros["plugin"], 2)}


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 512, 2048])
    parser.add_argument("--layers", type=int, default=43, help="each has its own 3 MiB of mHC weights; V4-Flash has 43")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.2, help="the least length of one turn")
    parser.add_argument(
        "--native",
        choices=["cpp", "torch"],
        default="cpp",
        help="vLLM's C++ ops, compiled from its source release if this build lacks them, or its torch kernels",
    )
    return parser.parse_args()


@torch.inference_mode()
def main():
    args = parse_args()
    os.environ.setdefault(envs.CPU_HOST, "1")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    import vllm.model_executor.layers.mhc  # before the C++ ops exist, or it would try to give them fake kernels
    from vllm.config import VllmConfig, set_current_vllm_config

    if args.native == "cpp" and not hasattr(torch.ops._C, "hc_pre_fused_cpu"):
        vllm_cpu.load()
    torch.set_num_threads(args.threads)
    with set_current_vllm_config(VllmConfig()):
        stacks = {"native": build_layers(args.layers)}
        take_over(CONFIG)  # which only reaches the layers built after it
        stacks["plugin"] = build_layers(args.layers)
    pack_model(stacks["plugin"], CONFIG.model_config)
    if args.native == "torch":
        use_torch_kernels(stacks["native"])
    setting = {
        "native": args.native,
        "backend": ops.warm_up(FLASH.hc_mult, FLASH.hidden_size, torch.bfloat16, "cpu"),
        "threads": args.threads,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "vllm": vllm.__version__,
    }
    for tokens in args.tokens:
        print(json.dumps(measure(stacks, tokens, args) | setting), flush=True)


if __name__ == "__main__":
    main()
