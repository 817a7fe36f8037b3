"""Registration with vLLM. It runs in every vLLM process, so it names our classes and imports none of them."""

import multiprocessing
import os
from functools import cache, partial

import vllm

from vllm_mhc import envs
from vllm_mhc.configs.backbones import ARCHITECTURES
from vllm_mhc.log import logger

TESTED_VERSIONS = ("0.30", "0.35", "0.36")


def _register_variables() -> None:
    from vllm.envs import environment_variables

    # Known variables reach Ray workers, enter the compile cache's key and draw no "unknown variable" warning.
    for name in (envs.BACKEND, envs.CPU_HOST):
        environment_variables[name] = partial(os.getenv, name)


def _register_models() -> None:
    from vllm.model_executor.models import ModelRegistry
    from vllm.transformers_utils import config, configs

    for model_type, architecture in ARCHITECTURES.items():
        ModelRegistry.register_model(architecture, f"{__package__}.models:{architecture}")
        # vLLM's own two tables for importing a config class on first use.
        config_class = architecture.replace("ForCausalLM", "Config")
        configs._CLASS_TO_MODULE[config_class] = f"{__package__}.model_configs"
        config._CONFIG_REGISTRY[model_type] = config_class


def _register_all() -> None:
    from vllm_mhc.model_executor import opt_in

    _register_variables()
    _register_models()
    opt_in.install()


@cache
def _report_untested(version: str, outcome: str) -> None:
    if multiprocessing.parent_process() is None:
        tested = ", ".join(TESTED_VERSIONS)
        logger.warning(
            "vllm-mhc is tested with vLLM %s, not %s: %s. Other models are not affected.", tested, version, outcome
        )


def register() -> None:
    if ".".join(vllm.__version__.split(".")[:2]) in TESTED_VERSIONS:
        _register_all()
        return
    try:
        _register_all()
        outcome = "check mHC models with `vllm-mhc verify`"
    except Exception as error:  # whatever moved in vLLM, other models must still start
        outcome = f"it could not register ({error!r}), so mHC models will not load"
    _report_untested(vllm.__version__, outcome)
