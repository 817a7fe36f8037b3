import pytest
import torch

from vllm_mhc import envs, ops
from vllm_mhc.kernels import reference, selection
from vllm_mhc.kernels.backend import ReferenceBackend


class Transposing(ReferenceBackend):
    def post(self, x, h_res, h_out, h_post):
        return super().post(x, h_res.mT, h_out, h_post)


class DroppingTheGain(ReferenceBackend):
    def pre(self, x, w, pre_mix):
        return super().pre(x, w._replace(norm_weight=None), pre_mix)


class SwappingTheEps(ReferenceBackend):
    def pre(self, x, w, pre_mix):
        return reference.pre(x, w, ops.MhcSpec(hc_eps=self.spec.norm_eps, norm_eps=self.spec.hc_eps), pre_mix)


class Refusing(ReferenceBackend):
    def __init__(self, problem):
        raise ops.BackendError(f"D={problem.hidden} is not for me")


FAULTS = {
    "Transposing": "disagrees with the reference: post x_next",
    "DroppingTheGain": "disagrees with the reference: post_pre h_in",
    "SwappingTheEps": "disagrees with the reference: pre",
    "Refusing": "D=64 is not for me",
    "Missing": "AttributeError",
}


def warm_up():
    return ops.warm_up(4, 64, torch.bfloat16, "cpu", ops.MhcSpec(norm_eps=1e-5))


@pytest.fixture(autouse=True)
def _fresh_choice(monkeypatch):
    monkeypatch.delenv(envs.BACKEND, raising=False)
    selection.forget_choices()
    yield
    selection.forget_choices()


@pytest.fixture(params=FAULTS)
def reason(request, monkeypatch):
    monkeypatch.setitem(selection.BACKENDS, "cpu", f"{__name__}:{request.param}")
    return FAULTS[request.param]


def test_one_line_names_the_backend(mhc_log):
    assert warm_up() == warm_up() == "cpu"
    assert mhc_log.messages == ["Using mHC backend cpu (cpu, bfloat16, n=4, D=64, norm_eps=1e-05)"]


def test_a_faulty_backend_is_skipped_with_its_reason(reason, mhc_log):
    assert warm_up() == "reference"
    assert [record.levelname for record in mhc_log.records] == ["WARNING", "WARNING"]
    assert reason in mhc_log.messages[0]


def test_a_forced_backend_never_falls_back(reason, monkeypatch):
    monkeypatch.setenv(envs.BACKEND, "cpu")
    with pytest.raises(ops.BackendError, match=f"VLLM_MHC_BACKEND=cpu cannot be used.*{reason}"):
        warm_up()


def test_an_unknown_name_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv(envs.BACKEND, "cuda")
    with pytest.raises(ops.BackendError, match="'cuda'; expected one of cann, vllm-ascend"):
        warm_up()


def test_the_check_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    warm_up()
    assert torch.equal(torch.get_rng_state(), state)


def test_use_backend_overrules_the_variable_until_its_block_ends(monkeypatch):
    monkeypatch.setenv(envs.BACKEND, "cpu")
    with pytest.raises(KeyError), ops.use_backend("reference"):
        assert warm_up() == "reference"
        raise KeyError
    assert warm_up() == "cpu"
