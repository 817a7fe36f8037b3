"""The platform class: the host's defaults, and where vLLM finds its parts.

vLLM imports this module while it is still choosing a platform, so most of vLLM cannot be imported yet.
"""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from vllm import envs
from vllm.platforms.cpu import CpuPlatform

from vllm_mhc.cpu_host import limits

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

GIB = 1 << 30


class CpuHost(CpuPlatform):
    def __init__(self) -> None:
        # vLLM's binding wants a NUMA node per worker and keeps a core back for each.
        if os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind") == "nobind":
            # Being set lets data-parallel ranks share a node; any other value also asks for binding.
            os.environ.setdefault("VLLM_CPU_SIM_MULTI_NUMA", "0")
        # vLLM cannot load back what it compiles ahead of time for a CPU. Inductor's own cache still works.
        os.environ.setdefault("VLLM_USE_AOT_COMPILE", "0")
        for name in ("VLLM_MHC_CPU_HOST", "VLLM_CPU_SIM_MULTI_NUMA"):  # or vLLM warns that they are unknown
            envs.environment_variables.setdefault(name, partial(os.getenv, name))

    @classmethod
    def import_kernels(cls) -> None:
        """There are none to import; the worker installs its own."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True  # the runner that needs no Triton, which vLLM itself uses on Arm

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: AttentionSelectorConfig, num_heads: int | None = None
    ) -> str:
        limits.refuse(
            {
                "--attention-backend": selected_backend is not None,
                "sparse attention": attn_selector_config.use_sparse,
                "reference sliding-window attention": attn_selector_config.use_rswa,
                "VLLM_BATCH_INVARIANT": attn_selector_config.use_batch_invariant,
            }
        )
        name = "LatentBackend" if attn_selector_config.use_mla else "Backend"
        return f"vllm_mhc.cpu_host.attention.{name}"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_mhc.cpu_host.communicator.Communicator"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = 16  # any size works, and small blocks share more prefixes

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        limits.refuse({f"{quant} quantisation": quant != "compressed-tensors"})

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        # Not the base class's, which insists on triton-cpu and fits the config to kernels that are absent.
        limits.check_vllm_version()
        limits.check_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling = False
        _configure_workers(vllm_config)
        _configure_compilation(vllm_config)
        _size_kv_cache(vllm_config)
        _prepare_front_end(vllm_config)


def _prepare_front_end(config: VllmConfig) -> None:
    from vllm_mhc.cpu_host import admission

    admission.install()
    if config.model_config and config.model_config.enable_prompt_embeds:
        from vllm_mhc.cpu_host import prompt_embeds

        prompt_embeds.lift_refusal()


def _configure_workers(config: VllmConfig) -> None:
    parallel = config.parallel_config
    if parallel.worker_cls == "auto":
        parallel.worker_cls = "vllm_mhc.cpu_host.worker.Worker"
    # Noted now, since each data-parallel engine of a dense model is later told that it is the only one.
    workers = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
    config.additional_config = {"cpu_host_workers": workers, **cast(dict, config.additional_config)}
    if envs.VLLM_CPU_OMP_THREADS_BIND != "nobind" and parallel.distributed_executor_backend == "uni":
        parallel.distributed_executor_backend = "mp"  # threads are bound as a worker process starts
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # OpenMP does not survive a fork
    os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # workers are daemons and cannot have children


def _configure_compilation(config: VllmConfig) -> None:
    from vllm.config import CompilationMode

    compilation = config.compilation_config
    compilation.cudagraph_capture_sizes = []
    config.kernel_config.enable_jit_warmup = False  # it would only exercise the sampler, which is plain torch
    if config.lora_config:
        compilation.mode = CompilationMode.NONE  # vLLM's CPU LoRA code cannot be traced
    elif compilation.mode == CompilationMode.VLLM_COMPILE:
        compilation.mode = CompilationMode.DYNAMO_TRACE_ONCE  # splitting the graph only serves CUDA graphs
        compilation.ir_enable_torch_wrap = False
        compilation.inductor_compile_config.update({"size_asserts": False, "cpp.dynamic_threads": True})
    # The "-" selects its torch implementation.
    others = [op for op in compilation.custom_ops if op[1:] != "rotary_embedding"]
    compilation.custom_ops = [*others, "-rotary_embedding"]


def _size_kv_cache(config: VllmConfig) -> None:
    """Unless told otherwise, hold a full batch up to 1 GiB, and always one request of full length."""
    cache, model, parallel = config.cache_config, config.model_config, config.parallel_config
    if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
        cache.kv_cache_memory_bytes = int(gibibytes) * GIB
    if model is None or cache.kv_cache_memory_bytes or cache.gpu_memory_utilization:
        return
    width = model.get_head_size() * (1 if model.use_mla else 2 * model.get_num_kv_heads(parallel))
    token_bytes = model.get_total_num_hidden_layers() * width * model.dtype.itemsize
    # Rounding, a sliding window's overlap and vLLM's null block take up to a block each.
    request_bytes = (model.max_model_len + 3 * cache.block_size) * token_bytes
    batch_bytes = config.scheduler_config.max_num_seqs * request_bytes
    cache.kv_cache_memory_bytes = max(request_bytes, min(batch_bytes, GIB))
