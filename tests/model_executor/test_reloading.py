"""A reload gives the new model, or is refused and the old one serves on, or stops the engine. Never a mixture."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.model_executor.parity import TOLERANCE, generate, offline_error
from tests.support.engine import open_llm
from tests.support.mhc_models import edit_config, edit_tensors, save_mhc_model
from vllm_mhc.errors import CheckpointError

pytestmark = pytest.mark.engine

SCALE, KEYS = "model.layers.2.ffn_hc.scale", "model.layers.1.self_attn.k_proj.weight"
NAN = torch.full((3,), torch.nan)


@pytest.fixture(scope="module")
def old(mhc_model):
    return mhc_model("llama")


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """Every layer differs from the old model's, in its mHC tensors and in its backbone."""
    model = save_mhc_model("llama", tmp_path_factory.mktemp("new"), seed=1)
    plain = load_file(model.plain_folder / "model.safetensors")
    for folder in (model.folder, model.plain_folder):
        edit_tensors(folder, {name: 0.9 * tensor for name, tensor in plain.items()})
    return model


@pytest.fixture(scope="module", params=["layerwise", "direct"])
def mode(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_RELOAD_MODE", request.param)
        yield request.param


@pytest.fixture(scope="module", params=["vllm", "transformers"])
def engine(request, old, mode):
    with open_llm(old.folder, enable_prefix_caching=False, model_impl=request.param) as llm:
        yield llm


@pytest.fixture
def llm(engine, old):
    reload(engine, weights_path=str(old.folder))
    return engine


def reload(llm, **arguments):
    llm.collective_rpc("reload_weights", kwargs=arguments)


def serves(llm, model):
    return offline_error(model.oracle(), generate(llm)) < TOLERANCE


def tensors_of(model):
    return load_file(model.folder / "model.safetensors")


def mhc_addresses(served):
    return {name: parameter.data_ptr() for name, parameter in served.named_parameters() if "hc" in name}


def test_a_folder_as_a_trainer_saves_it_is_loaded_in_place(llm, new, tmp_path):
    folder, addresses = shutil.copytree(new.folder, tmp_path / "new"), llm.apply_model(mhc_addresses)
    edit_config(folder, use_cache=False, pad_token_id=0, dtype="bfloat16", hc_exit=..., hc_post_scale=2, run="b")
    assert not serves(llm, new)
    reload(llm, weights_path=str(folder))
    assert serves(llm, new)
    assert llm.apply_model(mhc_addresses) == addresses  # captured graphs hold these


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"hc_transpose_res": False}, {}, "hc_transpose_res=False, but the model being served has True"),
        ({"rms_norm_eps": 0.1}, {}, "rms_norm_eps=0.1"),
        ({"model_type": "llama"}, {}, "model_type='llama'"),
        ({}, {SCALE: None}, f"lacks mHC tensors: {SCALE}"),
        ({}, {SCALE: NAN}, "holds NaN"),
        ({}, {KEYS: None}, f"lacks tensors for {KEYS}"),
        ({}, {KEYS: torch.ones(4, 4)}, "has shape"),
        ({}, {KEYS.replace("weight", "bias"): torch.ones(64)}, "unexpected tensor"),
    ],
)
def test_a_refused_folder_leaves_the_old_model(llm, old, new, tmp_path, keys, tensors, message):
    folder = shutil.copytree(new.folder, tmp_path / "bad")
    edit_config(folder, **keys)
    edit_tensors(folder, tensors)
    with pytest.raises(CheckpointError, match=message):
        reload(llm, weights_path=str(folder))
    assert serves(llm, old)
    reload(llm)  # from where the old model is, not from the folder that was refused


def test_a_damaged_shard_is_named_and_leaves_the_old_model(llm, old, new, tmp_path):
    shard = shutil.copytree(new.folder, tmp_path / "bad") / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=f"{shard} is truncated"):
        reload(llm, weights_path=str(shard.parent))
    assert serves(llm, old)


def test_tensors_may_come_in_parts(llm, old, new, mode):
    mhc = list(new.tensors.items())
    if mode == "direct":
        with pytest.raises(CheckpointError, match=r"needs the whole backbone.*VLLM_RELOAD_MODE=layerwise"):
            reload(llm, weights_iterator=mhc)
        assert serves(llm, old)
        llm.apply_model(lambda served: served.load_weights(mhc))
    else:
        reload(llm, weights_iterator=iter(mhc))
    reload(llm, weights_iterator=(named for named in tensors_of(new).items() if named[0] not in new.tensors))
    assert serves(llm, new)


@pytest.mark.parametrize("route", ["reload", "load_weights", "kernel format", "first of a stream"])
def test_a_bad_tensor_that_is_seen_in_time_leaves_the_old_model(llm, old, new, route):
    update = list((new.tensors | {SCALE: NAN}).items())
    routes = {
        "reload": lambda: reload(llm, weights_iterator=update),
        "load_weights": lambda: llm.apply_model(lambda served: served.load_weights(update)),
        "kernel format": lambda: reload(llm, weights_iterator=update, is_checkpoint_format=False),
        "first of a stream": lambda: reload(llm, weights_iterator=iter([(SCALE, NAN), *update])),
    }
    with pytest.raises(CheckpointError, match=f"{SCALE} holds NaN"):
        routes[route]()
    assert serves(llm, old)


def test_a_third_of_a_joined_module_is_refused(llm, old, new):
    with pytest.raises(CheckpointError, match=r"some of the tensors of .*qkv_proj, but not .*q_proj"):
        reload(llm, weights_iterator=[(KEYS, tensors_of(new)[KEYS])])
    assert serves(llm, old)


@pytest.mark.parametrize(
    ("changes", "is_checkpoint_format", "cause"),
    [({SCALE: NAN}, True, "holds NaN"), ({SCALE: NAN}, False, "holds NaN"), ({KEYS: NAN}, True, "has shape")],
)
def test_a_stream_that_fails_midway_stops_the_model_until_it_is_mended(llm, new, changes, is_checkpoint_format, cause):
    with pytest.raises(CheckpointError, match=cause):
        update = iter((new.tensors | changes).items())
        reload(llm, weights_iterator=update, is_checkpoint_format=is_checkpoint_format)
    for step in (lambda served: served(None, None), lambda served: served.compute_logits(torch.ones(1, 128))):
        with pytest.raises(CheckpointError, match=f"half old and half new.*{cause}"):
            llm.apply_model(step)
    reload(llm, weights_iterator=iter(tensors_of(new).items()))
    assert serves(llm, new)


def test_a_streamed_third_of_a_joined_module_stops_the_model(llm, new):
    with pytest.raises((CheckpointError, RuntimeError), match=r"some of the tensors|every update must resend"):
        reload(llm, weights_iterator=iter([(KEYS, tensors_of(new)[KEYS])]))
    with pytest.raises(CheckpointError, match="half old and half new"):
        llm.apply_model(lambda served: served(None, None))


def test_a_direct_reload_that_fails_before_it_writes_stops_the_model_too(llm, old, mode):
    """By then vLLM has undone its processing of the weights, such as a quantiser's packing."""
    if mode == "direct":
        with pytest.raises(RuntimeError, match="every update must resend"):
            reload(llm, weights_iterator=iter([]))
        with pytest.raises(CheckpointError, match="half old and half new"):
            llm.apply_model(lambda served: served(None, None))
    reload(llm, weights_iterator=iter(tensors_of(old).items() if mode == "direct" else []))
    assert serves(llm, old)


def test_level_two_sleep_keeps_the_mhc_tensors(llm):
    """The CPU host cannot sleep, so this asks the code of vLLM's GPU worker what it would discard."""
    from functools import partial
    from types import SimpleNamespace

    from vllm.v1.worker.gpu_worker import Worker

    def discarded(served):
        config = served._model_config
        worker = SimpleNamespace(model_config=config, get_draft_model=lambda: None)
        worker._get_sleep_parameters = partial(Worker._get_sleep_parameters, worker)
        served._keep_through_sleep()
        storages = Worker._discardable_parameters(worker, served)
        return {name: p.untyped_storage().data_ptr() in storages for name, p in served.named_parameters()}

    (is_discarded,) = llm.apply_model(discarded)
    assert is_discarded == {name: "hc" not in name for name in is_discarded}
