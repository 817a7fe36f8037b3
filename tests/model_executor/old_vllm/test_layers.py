"""vLLM 0.30, which stable Ascend users have. Its engine cannot run here, so the models are built and called by hand.

Its wheel has no CPU kernels: attention and the routed experts get stand-ins in plain torch.
"""

import pytest
import torch
import torch.nn.functional as F

from tests.support.mhc_models import MHC_FAMILIES, save_mhc_model
from tests.support.oracle import logprobs


def attention_stand_in(self, query, key, value, **_):
    q, k, v = (t.reshape(len(t), -1, self.head_size).transpose(0, 1) for t in (query, key, value))
    back = torch.arange(len(query))[:, None] - torch.arange(len(query))
    mask = (back >= 0) & (back < (self.sliding_window or len(query)))
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=self.impl.scale, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


@pytest.fixture
def load(monkeypatch, tmp_path):
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    assert vllm.__version__.startswith("0.30.")
    monkeypatch.setattr(vllm.platforms, "_current_platform", CpuPlatform())
    from vllm.config import set_current_vllm_config
    from vllm.distributed import cleanup_dist_env_and_memory, init_distributed_environment, initialize_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model

    monkeypatch.setattr(Attention, "forward", attention_stand_in)
    monkeypatch.setattr(torch.ops._C, "silu_and_mul", None, raising=False)  # looked up, but never called
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")

    def load(folder):
        options = {"dtype": "float32", "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
        config = EngineArgs(model=str(folder), **options).create_engine_config()
        with set_current_vllm_config(config):
            init_distributed_environment(1, 0, f"file://{tmp_path}/rendezvous", 0, "gloo")
            initialize_model_parallel()
            model = initialize_model(config)
            get_model_loader(config.load_config).load_weights(model, config.model_config)
        for module in model.modules():
            module.cpu_linear = F.linear
        return model.eval()

    yield load
    cleanup_dist_env_and_memory()


@pytest.mark.parametrize("family", MHC_FAMILIES)
@torch.no_grad()
def test_our_layers_build_load_and_match_the_oracle(load, family, tmp_path):
    tiny = save_mhc_model(family, tmp_path)
    model, oracle = load(tiny.folder), tiny.oracle()
    for layer, theirs in zip(model.model.layers, oracle.model.layers, strict=True):
        if hasattr(layer.mlp, "experts"):
            layer.mlp.forward = lambda h_in, block=theirs.mlp: block(h_in[None])[0]
    ids = torch.arange(3, 43)
    got = (model(ids, torch.arange(40)) @ model.lm_head.weight.T).log_softmax(-1)
    torch.testing.assert_close(got, logprobs(oracle, ids.tolist()), atol=1e-3, rtol=0)
