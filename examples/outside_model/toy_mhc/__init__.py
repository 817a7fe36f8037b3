def register():
    from vllm import ModelRegistry

    ModelRegistry.register_model("ToyMhcForCausalLM", "toy_mhc.model:ToyMhcForCausalLM")
