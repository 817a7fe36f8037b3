"""Xing4.0 publishes a SentencePiece model and remote code. This builds a small one of the same kind."""

import json
import shutil

import pytest
import sentencepiece

SPECIALS = ["<_start>", "<_end>", "<_user>", "<_bot>"]
TEXT = "the quick  fox\n\tjumps 42 times, 星辰"


@pytest.fixture(scope="module")
def folder(mhc_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("xing")
    for name in ("config.json", "remote.py"):
        shutil.copy(mhc_model("xing4_0").folder / name, folder)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the quick brown fox jumps over the lazy dog"] * 20),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=SPECIALS,
        user_defined_symbols=list("0123456789\n\t"),
        minloglevel=2,
    )
    config = {
        "tokenizer_class": "Xing4_0Tokenizer",
        "auto_map": {"AutoTokenizer": ["remote.Xing4_0Tokenizer", None]},
        "add_bos_token": False,
        "add_eos_token": False,
        "bos_token": "<_start>",
        "eos_token": "<_end>",
        "additional_special_tokens": SPECIALS,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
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
