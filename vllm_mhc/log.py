"""The package's logger."""

import logging

# A child of vLLM's logger, so that our lines follow its format and VLLM_LOGGING_LEVEL.
logger = logging.getLogger("vllm.mhc")
