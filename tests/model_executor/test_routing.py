"""Which class serves a checkpoint, and which checkpoints are left to others."""

import shutil

import pytest
from transformers import AutoConfig, PreTrainedConfig

import tests.support.engine  # noqa: F401  (chooses the platform)
from tests.support.mhc_models import edit_config
from tests.support.tiny_models import save_tiny_model
from vllm_mhc.errors import CheckpointError
from vllm_mhc.model_executor import opt_in
from vllm_mhc.tools.convert import convert


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())


@pytest.fixture
def edited(mhc_model, tmp_path):
    def edited(family, **keys):
        edit_config(folder := shutil.copytree(mhc_model(family).folder, tmp_path / family), **keys)
        return folder

    return edited


def configure(folder, flag=False, **options):
    from vllm import EngineArgs

    return EngineArgs(str(folder), hf_overrides={opt_in.CONFIG_KEY: flag}, **options).create_model_config()


@pytest.mark.parametrize(
    ("family", "keys", "model_impl", "architecture"),
    [
        ("llama", {}, "auto", "MhcLlamaForCausalLM"),
        ("xing4_0", {}, "vllm", "MhcDeepseekV3ForCausalLM"),
        ("llama", {}, "transformers", "MhcTransformersForCausalLM"),
        ("qwen3_moe", {}, "transformers", "MhcTransformersMoEForCausalLM"),
        ("llama", {"hidden_act": "gelu"}, "auto", "MhcTransformersForCausalLM"),
    ],
)
def test_the_class_that_is_chosen(edited, family, keys, model_impl, architecture):
    config = configure(edited(family, **keys), model_impl=model_impl)
    assert config.architecture == architecture
    assert config.using_transformers_backend() == ("Transformers" in architecture)


def test_native_layers_are_not_forced_on_a_model_that_they_would_change(edited):
    with pytest.raises(CheckpointError, match=r"--model-impl vllm cannot serve .* would not follow attention_bias"):
        configure(edited("qwen3", attention_bias=True), model_impl="vllm")


def test_the_transformers_backend_is_refused_on_a_vllm_without_its_hooks(edited, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.30.0")
    with pytest.raises(CheckpointError, match=r"needs the Transformers backend of vLLM 0\.35 or 0\.36: .*hidden_act"):
        configure(edited("llama", hidden_act="gelu"))


def test_a_folder_that_a_plain_class_saved_gets_one_story_from_vllm_and_convert(edited, mhc_model, tmp_path):
    folder = edited("llama", model_type="llama", architectures=["LlamaForCausalLM"])
    shutil.copy(mhc_model("llama").plain_folder / "model.safetensors", folder)
    for use in (configure, lambda folder: configure(folder, flag=True), lambda folder: convert(folder, tmp_path / "d")):
        with pytest.raises(CheckpointError, match=r"drops .* when it saves a model.* delete"):
            use(folder)


class MakersConfig(PreTrainedConfig):
    model_type = "xing4_0"


@pytest.mark.parametrize("is_first", [True, False], ids=["before us", "after us"])
def test_xing_is_left_to_another_plugin_unless_the_flag_is_given(mhc_model, monkeypatch, is_first):
    from transformers import CONFIG_MAPPING
    from vllm import ModelRegistry

    import vllm_mhc

    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    monkeypatch.setattr(CONFIG_MAPPING, "_extra_content", {})

    def makers_plugin():
        ModelRegistry.register_model("Xing4_0ForCausalLM", "vllm.model_executor.models.llama:LlamaForCausalLM")
        AutoConfig.register("xing4_0", MakersConfig)

    for plugin in (makers_plugin, vllm_mhc.register)[:: 1 if is_first else -1]:
        plugin()
    theirs, ours = (configure(mhc_model("xing4_0").folder, flag) for flag in (False, True))
    assert (theirs.architecture, type(theirs.hf_config)) == ("Xing4_0ForCausalLM", MakersConfig)
    assert (ours.architecture, ours.use_mla) == ("MhcDeepseekV3ForCausalLM", True)


def test_on_an_old_vllm_mhc_models_are_refused_plainly_and_others_are_left_alone(edited, tmp_path, monkeypatch):
    plain = save_tiny_model("llama", tmp_path / "plain")
    configure(plain)  # so that vLLM has loaded its plugins before it changes its number
    monkeypatch.setattr("vllm.__version__", "0.23.0")
    with pytest.raises(CheckpointError, match=r"cannot serve mHC models on vLLM 0\.23\.0: it needs vLLM 0\.30 or"):
        configure(edited("llama"))
    assert configure(plain).architecture == "LlamaForCausalLM"


@pytest.mark.parametrize(("version", "raised"), [("0.99.0", CheckpointError), ("0.35.0", AttributeError)])
def test_what_moved_in_an_untested_vllm_is_blamed_on_its_version(edited, monkeypatch, version, raised):
    monkeypatch.setattr("vllm.__version__", version)
    monkeypatch.setattr("vllm_mhc.model_executor.routing.refuse_bypass", lambda config, *_: config.moved_away)
    with pytest.raises(raised, match="moved_away"):
        configure(edited("llama"))
