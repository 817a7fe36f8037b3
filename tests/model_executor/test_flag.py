"""`--plugin mhc` and `vllm_mhc.enable()`, from vLLM's own parser to the config that its workers are sent."""

import pickle
import subprocess
import sys
from argparse import ArgumentParser
from types import SimpleNamespace

import pytest
from transformers import AutoConfig

import tests.support.engine  # noqa: F401  (chooses the platform)
import vllm_mhc
from tests.support.mhc_models import save_mhc_model
from vllm_mhc.errors import CheckpointError
from vllm_mhc.model_executor import opt_in

NO_WEIGHTS = "has no mHC weights.*vllm-mhc convert"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("flag")
    save_mhc_model("llama", root)
    AutoConfig.for_model("deepseek_v4", architectures=["DeepseekV4ForCausalLM"]).save_pretrained(root / "v4")
    return SimpleNamespace(plain=str(root / "plain"), mhc=str(root / "mhc"), v4=str(root / "v4"))


@pytest.fixture(scope="module")
def parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    for _ in range(2):  # a second flag of the same name would be an error
        opt_in.install()
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="command"))
    return parser


@pytest.fixture
def configure(parser):
    """The model config of `vllm serve MODEL FLAGS`."""
    from vllm import AsyncEngineArgs

    def configure(model, *flags):
        args = parser.parse_args(["serve", model, *flags])
        args.model = args.model_tag
        return AsyncEngineArgs.from_cli_args(args).create_model_config()

    return configure


@pytest.fixture(autouse=True)
def _disabled_and_quick(monkeypatch):
    monkeypatch.setattr(opt_in, "_enabled", False)
    # vLLM would start a process for each model class that it inspects.
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())


def offline_config(model, **options):
    from vllm import EngineArgs

    return EngineArgs(model, **options).create_model_config()


def halve_context(config):
    config.max_position_embeddings = 256
    return config


@pytest.mark.parametrize("flags", [["--plugin", "mhc"], ["--plugin=mhc"], ["--config", "{yaml}"]], ids=" ".join)
def test_every_spelling_stops_a_plain_model(configure, models, flags, tmp_path):
    (yaml := tmp_path / "serve.yaml").write_text("plugin: mhc\n")
    with pytest.raises(CheckpointError, match=NO_WEIGHTS):
        configure(models.plain, *(flag.format(yaml=yaml) for flag in flags))


def test_without_the_flag_nothing_changes(configure, models):
    for model in (models.plain, models.v4):
        config = configure(model)
        assert config.hf_overrides == {} and not opt_in.is_opted_in(config)


def test_another_plugin_name_is_refused(parser, capsys):
    with pytest.raises(SystemExit):
        parser.parse_args(["serve", "model", "--plugin", "mch"])
    assert "invalid choice: 'mch'" in capsys.readouterr().err


def test_our_checkpoint_keeps_its_layout_and_the_users_overrides(configure, models):
    config = configure(models.mhc, "--plugin", "mhc", "--hf-overrides", '{"hc_sinkhorn_iters": 7}')
    assert opt_in.is_opted_in(config) and config.hf_config.mhc_layout().spec.num_iters == 7


@pytest.mark.parametrize("flag", [[], ["--plugin", "mhc"]], ids=["alone", "with the flag"])
@pytest.mark.parametrize(
    ("bypass", "cause"),
    [
        (["--model-impl", "terratorch"], "--model-impl terratorch"),
        (["--hf-overrides", '{"architectures": ["LlamaForCausalLM"]}'], "LlamaForCausalLM"),
        (["--model-class-overrides", '{"MhcLlamaForCausalLM": "torch.nn:Identity"}'], "--model-class-overrides"),
    ],
    ids=["model-impl", "architecture", "class"],
)
def test_our_checkpoint_is_never_run_as_a_plain_model(configure, models, flag, bypass, cause):
    with pytest.raises(ValueError, match=cause):
        configure(models.mhc, *flag, *bypass)


def test_a_released_model_is_refused_where_transformers_would_run_it(configure, models):
    with pytest.raises(CheckpointError, match="--model-impl transformers would bypass"):
        configure(models.v4, "--plugin", "mhc", "--model-impl", "transformers")


def test_the_choice_travels_with_the_config_and_keys_the_compile_cache(configure, models):
    from vllm.config import VllmConfig

    plain, opted_in = configure(models.v4), configure(models.v4, "--plugin", "mhc")
    assert opt_in.is_opted_in(pickle.loads(pickle.dumps(opted_in)))
    keys = [VllmConfig(config).compile_factors() for config in (plain, configure(models.v4), opted_in)]
    assert keys[0] == keys[1] != keys[2]


def test_an_extra_api_server_sees_the_choice_before_it_loads_plugins(parser, models):
    from vllm import AsyncEngineArgs

    args = parser.parse_args(["serve", models.v4, "--plugin", "mhc"])
    args.model = args.model_tag
    AsyncEngineArgs.from_cli_args(args)
    unhooked = AsyncEngineArgs.from_cli_args.__wrapped__
    assert opt_in.is_opted_in(unhooked(AsyncEngineArgs, pickle.loads(pickle.dumps(args))).create_model_config())


@pytest.mark.parametrize("overrides", [{"max_position_embeddings": 256}, halve_context], ids=["dict", "callable"])
def test_enable_works_beside_the_users_overrides(models, overrides):
    vllm_mhc.enable()
    config = pickle.loads(pickle.dumps(offline_config(models.mhc, hf_overrides=overrides)))
    assert opt_in.is_opted_in(config) and config.max_model_len == 256
    assert callable(overrides) or opt_in.CONFIG_KEY not in overrides
    with pytest.raises(CheckpointError, match=NO_WEIGHTS):
        offline_config(models.plain, hf_overrides=overrides)


def test_enable_refuses_a_plugin_list_that_would_keep_it_from_the_workers(monkeypatch):
    from vllm import envs

    monkeypatch.setitem(vars(envs), "VLLM_PLUGINS", ["another"])
    with pytest.raises(ValueError, match="VLLM_PLUGINS does not list mhc"):
        vllm_mhc.enable()


def test_qwen4_is_refused_by_name(configure, tmp_path):
    AutoConfig.for_model("qwen4_exp", architectures=["Qwen4ExpForConditionalGeneration"]).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"is a Qwen4 model.*low-rank gates"):
        configure(str(tmp_path), "--plugin", "mhc")


def test_a_glm_without_hyper_connections_has_no_mhc_weights(configure, tmp_path):
    AutoConfig.for_model("glm5_next_text", architectures=["Glm5NextForCausalLM"], mhc=False).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=NO_WEIGHTS):
        configure(str(tmp_path), "--plugin", "mhc")


def test_installing_imports_neither_torch_nor_vllm():
    code = f"import sys, {opt_in.__name__} as m; m.install(); sys.exit('torch' in sys.modules or 'vllm' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_our_wrappers_pass_on_arguments_that_vllm_may_add(monkeypatch):
    def echo(*args, **kwargs):
        return SimpleNamespace(
            given=kwargs,
            method=None,
            hf_config=AutoConfig.for_model("llama"),
            add_argument_group=lambda *_: ArgumentParser(),
        )

    class EngineArgs:
        add_cli_args, from_cli_args, create_model_config = staticmethod(echo), classmethod(echo), echo
        create_speculative_config = echo

    class ModelConfig:
        hf_config, get_model_arch_config = AutoConfig.for_model("llama"), echo

    class WorkerWrapperBase:
        vllm_config, init_device = SimpleNamespace(model_config=ModelConfig()), echo

    stand_in = SimpleNamespace(EngineArgs=EngineArgs, ModelConfig=ModelConfig, WorkerWrapperBase=WorkerWrapperBase)
    for name in ("vllm.engine.arg_utils", "vllm.config.model", "vllm.v1.worker.worker_base"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    opt_in.install()
    methods = [EngineArgs.add_cli_args, EngineArgs.from_cli_args, EngineArgs().create_model_config]
    methods.append(EngineArgs().create_speculative_config)
    for method in (*methods, ModelConfig().get_model_arch_config, WorkerWrapperBase().init_device):
        assert method.__wrapped__ is echo
        assert method("another", newer=1).given == {"newer": 1}
