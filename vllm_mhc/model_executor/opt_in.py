"""The opt-in: `--plugin mhc` on vLLM's command line, and `enable()` offline.

vLLM has no hook for a new flag, so a few of its methods are wrapped here. The choice travels as a key of the model's
config, set through `hf_overrides`: that reaches every API server, engine and worker, and keys the compile cache.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any

from vllm_mhc.configs.backbones import ARCHITECTURES
from vllm_mhc.errors import CheckpointError
from vllm_mhc.model_executor.released.families import find_family

CONFIG_KEY = "vllm_mhc_plugin"

_enabled = False


def install() -> None:
    """Hook the parts of vLLM that this process has imported. Without the opt-in the hooks only pass calls on."""
    if arg_utils := sys.modules.get("vllm.engine.arg_utils"):
        _wrap(arg_utils.EngineArgs, "add_cli_args", _add_cli_args)
        _wrap(arg_utils.EngineArgs, "from_cli_args", _from_cli_args)
        _wrap(arg_utils.EngineArgs, "create_model_config", _create_model_config)
        _wrap(arg_utils.ModelConfig, "get_model_arch_config", _get_model_arch_config)
    if worker_base := sys.modules.get("vllm.v1.worker.worker_base"):
        _wrap(worker_base.WorkerWrapperBase, "init_device", _init_device)


def enable() -> None:
    """The offline twin of `--plugin mhc`, for every `LLM` that this process creates from now on."""
    global _enabled
    import vllm.engine.arg_utils
    import vllm.envs

    if vllm.envs.VLLM_PLUGINS is not None and "mhc" not in vllm.envs.VLLM_PLUGINS:
        raise ValueError("VLLM_PLUGINS does not list mhc, so vLLM's workers would not load it; add it to the list")
    install()
    _enabled = True


def is_opted_in(model_config: Any) -> bool:
    return getattr(model_config.hf_config, CONFIG_KEY, False)


def _wrap(owner: type, name: str, hook: Callable[..., Any]) -> None:
    """Send a method's calls to `hook(original, ...)`, once however often this runs."""
    hooked = vars(owner).get("_mhc_hooked", ())
    if name in hooked:
        return
    member = vars(owner)[name]
    original = getattr(member, "__func__", member)

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, type(member)(method) if isinstance(member, staticmethod | classmethod) else method)
    owner._mhc_hooked = (*hooked, name)  # type: ignore[attr-defined]


def _add_cli_args(original: Callable[..., ArgumentParser], parser: ArgumentParser) -> ArgumentParser:
    parser = original(parser)
    parser.add_argument_group("mHC", "From the vllm-mhc plugin.").add_argument(
        "--plugin",
        choices=["mhc"],
        help="Serve an mHC model on the best checked backend. Any other model stops start-up.",
    )
    return parser


def _from_cli_args(original: Callable[..., Any], cls: type, args: Namespace) -> Any:
    if _enabled or getattr(args, "plugin", None) == "mhc":
        # Into `args` itself: extra API servers get a copy of it, and read it before they load any plugin.
        args.hf_overrides = _with_opt_in(getattr(args, "hf_overrides", None))
    return original(cls, args)


def _create_model_config(original: Callable[..., Any], engine_args: Any) -> Any:
    from pydantic import ValidationError

    if _enabled:
        engine_args.hf_overrides = _with_opt_in(engine_args.hf_overrides)
    try:
        model_config = original(engine_args)
    except ValidationError as error:  # pydantic would bury our message in a dump of the arguments
        if isinstance(cause := error.errors()[0].get("ctx", {}).get("error"), CheckpointError):
            raise cause from None
        raise
    if is_opted_in(model_config):
        # A worker in this process, or forked from it, does not load plugins again.
        import vllm.v1.worker.worker_base  # noqa: F401

        install()
    return model_config


def _get_model_arch_config(original: Callable[..., Any], model_config: Any, *args: Any, **kwargs: Any) -> Any:
    """First called once config.json is read, and before vLLM's slow inspection of the model's class."""
    if not hasattr(model_config, "model_arch_config") and model_config.runner != "draft":
        if _is_our_checkpoint(model_config.hf_config):
            _refuse_bypass(model_config, ARCHITECTURES.values())
        elif is_opted_in(model_config):
            _refuse_bypass(model_config, find_family(model_config).architectures)
    return original(model_config, *args, **kwargs)


def _init_device(original: Callable[..., None], worker: Any) -> None:
    """The last call that every kind of worker gets before it builds its model."""
    original(worker)
    model_config = worker.vllm_config.model_config
    if model_config is not None and is_opted_in(model_config) and not _is_our_checkpoint(model_config.hf_config):
        from vllm_mhc.model_executor.released.takeover import take_over

        take_over(worker.vllm_config)


def _with_opt_in(overrides: Any) -> Any:
    if not callable(overrides):
        return {**(overrides or {}), CONFIG_KEY: True}
    is_wrapped = getattr(overrides, "func", None) is _override_then_opt_in
    return overrides if is_wrapped else partial(_override_then_opt_in, overrides)


def _override_then_opt_in(overrides: Callable[[Any], Any], hf_config: Any) -> Any:
    hf_config = overrides(hf_config)
    setattr(hf_config, CONFIG_KEY, True)
    return hf_config


def _is_our_checkpoint(hf_config: Any) -> bool:
    # The class keeps the model type on disk; an instance has its backbone's.
    return type(hf_config).model_type in ARCHITECTURES or hasattr(hf_config, "mhc_format_version")


def _refuse_bypass(model_config: Any, expected: Iterable[str]) -> None:
    architectures = set(model_config.hf_config.architectures or ())
    if model_config.model_impl not in ("auto", "vllm"):
        cause = f"--model-impl {model_config.model_impl}"
    elif strangers := architectures.difference(expected):
        cause = f"the architecture {', '.join(sorted(strangers))}"
    elif architectures.intersection(model_config.model_class_overrides):
        cause = "--model-class-overrides"
    else:
        return
    raise CheckpointError(f"{model_config.model} is an mHC model, but {cause} would bypass vllm-mhc; remove it")
