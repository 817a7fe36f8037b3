"""Xing4.0's tokenizer, without the checkpoint's remote code."""

from itertools import groupby
from pathlib import Path
from typing import Any

from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

from vllm_mhc.hf.remote_code import bring_named_files


class Xing4_0Tokenizer(SentencePieceBackend):
    """SentencePiece, run apart on each stretch of text between special tokens.

    Left to itself, transformers would convert tokenizer.model to a fast tokenizer that gives other ids.
    """

    def __init__(self, vocab_file: str, add_bos_token: bool = False, add_eos_token: bool = False, **kwargs: object):
        pattern = "_".join(end for end, add in (("bos", add_bos_token), ("eos", add_eos_token)) if add) or "none"
        super().__init__(vocab_file=vocab_file, **{"special_tokens_pattern": pattern, **kwargs})

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> tuple[str, ...]:
        settings_file, *others = super().save_pretrained(save_directory, *args, **kwargs)
        bring_named_files(Path(settings_file), self.name_or_path)
        return settings_file, *others

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        runs = groupby(tokens, key=self.added_tokens_encoder.__contains__)
        return "".join("".join(run) if added else self.sp_model.decode(list(run)) for added, run in runs)
