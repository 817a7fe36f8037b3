import json
import math
import re

import pytest
import torch

from tests.support.engine import ENVIRONMENT  # noqa: F401  (verify's engine inherits it)
from tests.support.mhc_models import save_mhc_model
from tests.support.oracle import logprobs
from vllm_mhc.cli import main
from vllm_mhc.tools.verify.agreement import Position, compare
from vllm_mhc.tools.verify.samples import read_prompts, read_saved

RECORD = {"token_ids": [1, 2, 3], "logprobs": [-0.5, 0]}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_mhc_model("llama", tmp_path_factory.mktemp("llama"))


def verify(capsys, model, *options, **engine_args):
    engine_args = json.dumps({"enforce_eager": True, **engine_args})
    status = main(["verify", *map(str, (model.folder, *options)), "--engine-args", engine_args])
    return status, capsys.readouterr().out


def save_logprobs(model, path):
    with path.open("w") as file:
        for tokens in (list(range(5, 300, 7)), [9, 8]):
            rows = logprobs(model, tokens)[:-1]
            chosen = rows[range(len(rows)), tokens[1:]].tolist()
            print(json.dumps({"token_ids": tokens, "logprobs": chosen, "top_ids": rows.argmax(-1).tolist()}), file=file)
    return path


@pytest.mark.engine
def test_vllm_agrees_with_transformers(llama, capsys):
    status, report = verify(capsys, llama)
    assert (status, report.count(" ok\n")) == (0, 4), report
    assert "reference backend) against" not in report


@pytest.mark.engine
def test_training_code_with_the_other_orientation_fails(llama, tmp_path, capsys):
    trained = llama.oracle()
    for layer in trained.model.layers:
        layer.mixing = "bsij,bsjd->bsid"
    status, report = verify(capsys, llama, "--against", save_logprobs(trained, tmp_path / "saved.jsonl"))
    assert status == 1
    assert re.search("mean logprob difference.*FAILED", report)


@pytest.mark.engine
@pytest.mark.slow
def test_training_code_with_the_same_orientation_passes(llama, tmp_path, capsys):
    status, report = verify(capsys, llama, "--against", save_logprobs(llama.oracle(), tmp_path / "saved.jsonl"))
    assert (status, report.count(" ok\n")) == (0, 4), report


@pytest.mark.engine
@pytest.mark.slow
def test_a_server_that_transposes_fails(llama, tmp_path, capsys):
    (prompts := tmp_path / "prompts.txt").write_text("the sea is calm tonight\nand the tide is full\n")
    status, report = verify(capsys, llama, "--prompts", prompts, hf_overrides={"hc_transpose_res": False})
    assert status == 1
    assert re.search("mean logprob difference.*FAILED", report)


@pytest.mark.engine
@pytest.mark.slow
def test_xings_published_layout_passes(tmp_path, capsys):
    status, report = verify(capsys, save_mhc_model("xing4_0", tmp_path))
    assert status == 0, report


def test_a_plain_model_is_refused(llama, capsys):
    assert main(["verify", str(llama.plain_folder)]) == 1
    assert "vllm-mhc convert" in capsys.readouterr().err


def position(*probabilities):
    return Position(0, dict(enumerate(map(math.log, probabilities))), probabilities.index(max(probabilities)))


def test_the_measures():
    expected = [position(0.5, 0.3), position(0.2, 0.7)]
    served = [position(0.25, 0.6), position(0.2, 0.7)]
    p, q = torch.tensor([[0.5, 0.3, 0.2], [0.25, 0.6, 0.15]])
    kl = (p * (p / q).log()).sum().item()
    measures = compare(expected, served, "float32")
    assert [m.value for m in measures] == pytest.approx([math.log(2) / 2, math.log(2), kl / 2, 0.5], rel=1e-5)
    assert not any(m.passed for m in measures)


def test_a_near_tie_counts_as_agreement():
    assert all(m.passed for m in compare([position(0.4, 0.4001)], [position(0.4001, 0.4)], "float32"))


def test_nan_fails():
    broken = Position(0, {0: math.nan}, 0)
    assert not any(m.passed for m in compare([position(0.5)] * 2, [position(0.5), broken], "bfloat16"))


def test_files_saved_on_windows(tmp_path):
    path = tmp_path / "file"
    path.write_text("café\u2028one\n\n two\n", "utf-8-sig", newline="\r\n")
    assert read_prompts(path) == ["café\u2028one", " two"]
    path.write_text(f"\n{json.dumps(RECORD)}\n\n", "utf-8-sig", newline="\r\n")
    assert read_saved(path, 9) == [([1, 2, 3], [(2, {2: -0.5}, None), (3, {3: 0}, None)])]


@pytest.mark.parametrize(
    ("content", "message"),
    [("é".encode("cp1252"), "not UTF-8"), ("a".encode("utf-16-le"), "as UTF-16 does"), (b" \n", "is empty")],
)
def test_unreadable_prompts(tmp_path, content, message):
    (path := tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"token_ids": None}, "expected a list under 'token_ids'"),
        ({"token_ids": [1], "logprobs": []}, "at least two tokens"),
        ({"token_ids": [1, 9, 3]}, r"token_ids\[1\] is 9"),
        ({"logprobs": [-1, -1, -1]}, "logprobs has 3 entries; expected 2"),
        ({"logprobs": [-1, 2.5]}, "not a logit or a loss"),
        ({"logprobs": [-1, math.nan]}, r"logprobs\[1\] is nan"),
        ({"top_ids": [1, "2"]}, r"top_ids\[1\] is '2'"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, changes, message):
    (path := tmp_path / "file").write_text(f"{json.dumps(RECORD)}\n{json.dumps(RECORD | changes)}")
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        read_saved(path, 9)
