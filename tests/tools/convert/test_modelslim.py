"""Folders from Ascend's quantiser, and backbones that a quantiser has rotated."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import vllm_mhc.hf  # noqa: F401
from tests.support.mhc_models import edit_config, save_mhc_model
from tests.support.modelslim import ROTATION_FILE, rotate_as_modelslim_does
from tests.support.oracle import logprobs
from vllm_mhc.errors import CheckpointError
from vllm_mhc.tools.convert import convert

pytestmark = pytest.mark.usefixtures("reference_backend")
load = AutoModelForCausalLM.from_pretrained
TOKENS = list(range(5, 300, 19))


def test_a_plain_folder_is_converted_whole(source, dest):
    expected = logprobs(load(source), TOKENS)
    rotate_as_modelslim_does(source)
    convert(source, dest)
    for name in (ROTATION_FILE, "quant_model_description.json"):
        assert (dest / name).read_bytes() == (source / name).read_bytes()
    torch.testing.assert_close(logprobs(load(dest), TOKENS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_rotated", [False, True])
def test_trained_tensors_are_rotated_with_the_backbone_once_the_user_says_how_they_are(tmp_path, dest, is_rotated):
    model = save_mhc_model("llama", tmp_path)
    rotate_as_modelslim_does(model.folder, rotates_mhc=is_rotated)
    with pytest.raises(CheckpointError, match="--set mhc_rotated=false to have them rotated"):
        convert(model.folder, dest, {"model_type": "llama"})
    convert(model.folder, dest, {"model_type": "llama", "mhc_rotated": is_rotated})
    assert load(dest).config.mhc_rotated is True
    torch.testing.assert_close(logprobs(load(dest), TOKENS), logprobs(model.oracle(), TOKENS), atol=1e-4, rtol=0)


def test_a_rotation_that_is_not_stored_or_not_there_is_refused(tmp_path, dest):
    folder, options = save_mhc_model("llama", tmp_path).folder, {"model_type": "llama", "mhc_rotated": False}
    with pytest.raises(CheckpointError, match="no quantiser has rotated this backbone"):
        convert(folder, dest, options)
    edit_config(folder, quantization_config={"transform_config": {"config_groups": {"R1": {}}}})
    with pytest.raises(CheckpointError, match="does not store its rotation"):
        convert(folder, dest, options)
