"""The classes that vLLM builds: one file for each family on its native layers, and one for every other backbone."""
