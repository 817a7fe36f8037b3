"""A stand-in for vllm-ascend's worker, on the CPU.

Its platform, config checks, patches, layers, compiler and graph wrapper are the real ones. Stood in for are the
device, the graph object, HCCL (by gloo), and the kernels of attention, RoPE and SwiGLU. MLA and the routed experts
are replaced by tanh, so models that have them run, but compute something else.
"""

import os
import sys
from contextlib import ExitStack, chdir, contextmanager
from functools import partial
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from tests.ascend.recorded_graph import RecordedGraph, capture
from tests.ascend.vendor_stand_ins import NPU_KERNEL

# vllm-ascend's patches import these for its vision and linear-attention models.
ABSENT_MODULES = ("torchvision.transforms.v2", "fla_npu.ops.ascendc")
# Python ops that vLLM and vllm-ascend register for NPU tensors only.
HOST_OPS = (
    *("unified_attention_with_output", "unquantized_gemm", "npu_rotary_embedding"),
    *("all_reduce", "all_gather", "reduce_scatter"),
)
# vllm-ascend sums the experts' results over the ranks in ops of its own. Those of tanh are already whole.
EXPERT_SUMS = ("maybe_all_reduce_tensor_model_parallel", "maybe_all_reduce_shared_expert")
# Their patterns are built from NPU tensors.
DEVICE_BOUND_PASSES = ("fuse_norm_quant", "fuse_qknorm_rope", "fuse_muls_add")


def _as_if_on_npu(name, *args, **kwargs):
    return getattr(torch.ops.vllm, name).default.redispatch(NPU_KERNEL, *args, **kwargs)


def _swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return silu(gate) * up


def _rope(positions, query, key, cos_sin_cache, head_size, **_):
    cos, sin = cos_sin_cache[positions, None].chunk(2, -1)

    def rotate(heads):
        first, second = heads.unflatten(1, (-1, head_size)).chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(1)

    return rotate(query), rotate(key)


def _attend(impl, _layer, query, key, value, _cache, _metadata, output, **_):
    """The batch is one sequence. The real kernel never reads padded rows, so here their NaN is kept out."""
    heads = (t.nan_to_num(0, 0, 0).transpose(0, 1) for t in (query, key, value))
    attended = scaled_dot_product_attention(*heads, is_causal=True, scale=impl.scale, enable_gqa=True)
    return output.copy_(attended.transpose(0, 1))


def _mla(hidden_states, output, _layer_name):
    output.copy_(hidden_states.tanh())


def _stand_in_for_absent_modules():
    from transformers.utils import is_torchvision_available

    is_torchvision_available()  # cached, so transformers will not take the stand-in for real
    for name in ABSENT_MODULES:
        while name:
            sys.modules.setdefault(name, mock.MagicMock(__spec__=mock.Mock()))
            name = name.rpartition(".")[0]


class Worker:
    def __init__(self, folder, rank):
        self._folder, self._rank = folder, rank

    def engine_config(self, model, **engine_args):
        from vllm.engine.arg_utils import EngineArgs
        from vllm_ascend import ascend_config, utils

        ascend_config.clear_ascend_config()
        utils._IS_MOE_MODEL = None
        defaults = {"dtype": "bfloat16", "max_num_seqs": 8, "additional_config": {}}
        args = EngineArgs(str(model), **defaults | engine_args)
        args.additional_config["ascend_compilation_config"] = dict.fromkeys(DEVICE_BOUND_PASSES, False)
        with chdir(self._folder):  # it creates folders there
            return args.create_engine_config()

    def configure(self, model, **engine_args):
        """vLLM's config for a model, taken through the steps of `NPUWorker.__init__` and `init_device`."""
        from vllm import distributed
        from vllm.config import set_current_vllm_config
        from vllm_ascend import ascend_config, utils
        from vllm_ascend.distributed import parallel_state

        config = self.engine_config(model, **engine_args)
        config.device_config.device = torch.device("cpu")
        utils.register_ascend_customop(config)
        ascend_config.init_ascend_config(config)
        utils.set_potential_max_tokens(config)
        parallel_state.destroy_ascend_model_parallel()
        distributed.destroy_model_parallel()
        with set_current_vllm_config(config):
            ranks = config.parallel_config.tensor_parallel_size
            distributed.init_distributed_environment(ranks, self._rank, f"file://{self._folder}/rendezvous", 0, "gloo")
            distributed.ensure_model_parallel_initialized(ranks, 1)
            parallel_state.init_ascend_model_parallel(config.parallel_config, config.engram_config)
        return config

    def load(self, model, **engine_args):
        """The config, and the model with its weights."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import get_model

        config = self.configure(model, **engine_args)
        with set_current_vllm_config(config):
            return config, get_model(vllm_config=config)


def _patch_vllm(enter):
    from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
    from vllm.model_executor.models import registry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from vllm_ascend.utils import adapt_patch

    adapt_patch()
    from vllm_ascend.attention.attention_v1 import AscendAttentionBackendImpl

    enter(mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()))  # a process per model is slow
    enter(mock.patch.object(AscendAttentionBackendImpl, "forward", _attend))
    enter(mock.patch("vllm_ascend.patch.worker.patch_distributed.NPUCommunicator", DeviceCommunicatorBase))
    exchange = mock.Mock(**{"token_dispatcher.expert_ids_per_ep_rank": None})
    for method in ("AlltoAll", "MC2", "FusedMC2"):  # the ways in which tokens reach another rank's experts
        enter(mock.patch(f"vllm_ascend.ops.fused_moe.moe_comm_method.{method}CommImpl", return_value=exchange))
    npu, host = (enter(torch.library._scoped_library(name, "IMPL")) for name in ("npu", "vllm"))
    npu.impl("npu_swiglu", _swiglu, "CPU")
    npu.impl("npu_mrope", _rope, "CPU")
    npu.impl("npu_format_cast", lambda tensor, *_, **__: tensor.clone(), "CPU")
    host.impl("mla_forward", _mla, "CPU")
    host.impl("moe_forward", lambda h, *_: h.tanh(), "CPU")
    host.impl("moe_forward_shared", lambda h, *_: (h.tanh(), h.tanh()), "CPU")
    for name in EXPERT_SUMS:
        host.impl(name, lambda states, *_: states.clone(), "CPU")
    for name in HOST_OPS:
        host.impl(name, partial(_as_if_on_npu, name), "CPU")


@contextmanager
def start_worker(folder, rank=0):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "VLLM_DISABLE_COMPILE_CACHE": "1", "VLLM_CACHE_ROOT": str(folder)}
    device = {
        "NPUGraph": RecordedGraph,
        "graph": capture,
        "graph_pool_handle": lambda: (0, 0),
        "is_current_stream_capturing": lambda: RecordedGraph.capturing,
        "current_device": lambda: 0,
        "current_stream": mock.Mock(),
        "Stream": mock.Mock,
    }
    _stand_in_for_absent_modules()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, environment))
        stack.enter_context(mock.patch.multiple(torch.npu, **device))
        stack.enter_context(mock.patch.object(torch.Tensor, "npu", lambda tensor: tensor))
        _patch_vllm(stack.enter_context)
        yield Worker(folder, rank)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
