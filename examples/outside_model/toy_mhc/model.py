"""An mHC architecture of one's own in vLLM: Llama's blocks, in a layer that is written here."""

from vllm.model_executor.models import llama

from vllm_mhc.configs.layout import MhcLayout
from vllm_mhc.model_executor.loading import CheckedWeights
from vllm_mhc.nn import HyperConnection, HyperHead, Streams


class ToyLayer(llama.LlamaDecoderLayer):
    def __init__(self, vllm_config, prefix):
        super().__init__(vllm_config, prefix)
        mhc = MhcLayout.from_config(vars(vllm_config.model_config.hf_config))
        self.attn_hc = HyperConnection(mhc.hidden, mhc.streams, mhc.spec)
        self.ffn_hc = HyperConnection(mhc.hidden, mhc.streams, mhc.spec)

    def forward(self, positions, x):
        x, h_in = self.attn_hc(x, self.input_layernorm.weight)
        x = x.post(self.self_attn(positions, h_in))
        x, h_in = self.ffn_hc(x, self.post_attention_layernorm.weight)
        return x.post(self.mlp(h_in))


class ToyModel(llama.LlamaModel):
    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
        embeddings = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        x = Streams.expand(embeddings, self.hc_head.streams)
        for layer in self.layers:
            x = layer(positions, x)
        return self.norm(self.hc_head(x))


class ToyMhcForCausalLM(CheckedWeights, llama.LlamaForCausalLM):
    supports_pp = False

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        mhc = MhcLayout.from_config(vars(self.config))
        self.model.hc_head = HyperHead(mhc.hidden, mhc.streams, mhc.spec)
        self.init_mhc(vllm_config)

    def _init_model(self, vllm_config, prefix="", **_):
        return ToyModel(vllm_config=vllm_config, prefix=prefix, layer_type=ToyLayer)
