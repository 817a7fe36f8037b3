"""Our models in vLLM: the plugin and its flag, the decoder layer, the loader, and the released models."""
