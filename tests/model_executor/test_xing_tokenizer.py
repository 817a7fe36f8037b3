"""Xing4.0 publishes a SentencePiece model and remote code. This builds a small one of the same kind."""

import shutil

import pytest
import sentencepiece

from tests.support.mhc_models import save_xing_tokenizer

TEXT = "the quick  fox\n\tjumps 42 times, 星辰"


@pytest.fixture(scope="module")
def folder(mhc_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("xing")
    for name in ("config.json", "remote.py"):
        shutil.copy(mhc_model("xing4_0").folder / name, folder)
    save_xing_tokenizer(folder)
    return folder


def test_ids_are_sentencepieces_own_for_each_stretch_between_special_tokens(folder):
    from vllm.plugins import load_general_plugins
    from vllm.tokenizers import get_tokenizer

    load_general_plugins()
    tokenizer = get_tokenizer(str(folder))
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    user, bot = pieces.piece_to_id(["<_user>", "<_bot>"])
    text = f"<_user>{TEXT}<_bot> lazy dog"
    ids = tokenizer.encode(text)
    assert ids == [user, *pieces.encode(TEXT), bot, *pieces.encode(" lazy dog")]
    assert tokenizer.decode(ids) == text
