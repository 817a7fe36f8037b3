"""Registration with vLLM. It runs in every vLLM process, so it names our classes and imports none of them."""

import multiprocessing
import os
from functools import cache, partial

import vllm

from vllm_mhc import envs
from vllm_mhc.configs.model_types import XING_MODEL_TYPE, resolve_on_demand
from vllm_mhc.cpu_host import explain_missing_platform
from vllm_mhc.log import logger
from vllm_mhc.model_executor import opt_in
from vllm_mhc.model_executor.architectures import MODEL_CLASSES, is_xing_taken
from vllm_mhc.model_executor.xing import register_parsers
from vllm_mhc.versions import VLLM_RELEASES, is_too_old, release_of


def _register_variables() -> None:
    from vllm.envs import environment_variables

    # Known variables reach Ray workers, enter the compile cache's key and draw no "unknown variable" warning.
    for name in (envs.BACKEND, envs.CPU_HOST):
        environment_variables[name] = partial(os.getenv, name)


def _find_config_class(model_type: str) -> type | None:
    if model_type == XING_MODEL_TYPE and is_xing_taken():
        return None
    from vllm_mhc.hf.registry import find_config_class

    return find_config_class(model_type)


def _register_all() -> None:
    from vllm.model_executor.models import ModelRegistry

    _register_variables()
    for architecture, model_class in MODEL_CLASSES.items():
        ModelRegistry.register_model(architecture, f"{__package__}.models.{model_class}")
    resolve_on_demand(_find_config_class)
    opt_in.install()
    register_parsers()
    explain_missing_platform()


@cache
def _report_untested(version: str, outcome: str) -> None:
    if multiprocessing.parent_process() is None:
        tested = ", ".join(VLLM_RELEASES)
        logger.warning(
            "vllm-mhc is tested with vLLM %s, not %s: %s. Other models are not affected.", tested, version, outcome
        )


def register() -> None:
    if release_of(vllm.__version__) in VLLM_RELEASES:
        _register_all()
        return
    try:
        _register_all()
        outcome = "it refuses mHC models" if is_too_old(vllm.__version__) else "check mHC models with `vllm-mhc verify`"
    except Exception as error:  # whatever moved in vLLM, other models must still start
        outcome = f"it could not register ({error!r}), so mHC models will not load"
    _report_untested(vllm.__version__, outcome)
