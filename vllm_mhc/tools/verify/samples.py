"""What `verify` runs: prompts, or token sequences with the logprobs that training code gave them."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from vllm_mhc.tools.json_text import parse_object
from vllm_mhc.tools.verify.agreement import Position

PROMPTS = (
    "The lighthouse keeper had not seen a ship for nineteen days, so when the lamp of a trawler rose over the "
    "eastern swell she put down her book, climbed the stairs and",
    "def merge(left, right):\n    result = []\n    while left and right:\n"
    "        result.append((left if left[0] <= right[0] else right).pop(0))\n    return",
    "Question: A train covers 180 km in 2 hours and 15 minutes. What is its average speed?\nAnswer: First,",
    "Water expands as it freezes, because its molecules settle into an open lattice. That is why ice floats, and why",
    "Le marché ouvre à sept heures. Der Zug fährt um acht. 今天的天气很好。",
    "Hello",
)
# Only tokenised. Tokenizers of one vocabulary differ in how they split digits, spaces, contractions and accents.
AWKWARD_TEXT = "  I'LL pay $1234567.89,\tdon't\r\n\n   wait... cafe\u0301 \ufb01n camelCase/snake_case \U0001f600 "


class Saved(NamedTuple):
    token_ids: list[int]
    positions: list[Position]


def _lines(path: Path) -> list[tuple[str, str]]:
    """Each line that is not blank, after its place in the file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, as UTF-16 does; save it as UTF-8")
    lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise ValueError(f"{path} is empty")
    return lines


def read_prompts(path: Path) -> list[str]:
    """One prompt a line."""
    return [line for _, line in _lines(path)]


def read_saved(path: Path, vocab_size: int) -> list[Saved]:
    """JSON Lines of `token_ids`, `logprobs` and, optionally, `top_ids`."""
    records = ((place, parse_object(line, f"{place} (each line is one whole record)")) for place, line in _lines(path))
    return [_saved(record, place, vocab_size) for place, record in records]


def _saved(record: dict[str, Any], place: str, vocab_size: int) -> Saved:
    def column(key: str, is_valid: Callable[[Any], bool], expected: str, length: int | None = None) -> list[Any]:
        values = record.get(key)
        if not isinstance(values, list):
            raise ValueError(f"{place}: expected a list under {key!r}; the keys are {list(record)}")
        if length is not None and len(values) != length:
            raise ValueError(
                f"{place}: {key} has {len(values)} entries; expected {length}, as the first token has none"
            )
        for index, value in enumerate(values):
            if not is_valid(value):
                raise ValueError(f"{place}: {key}[{index}] is {value!r:.40}; expected {expected}")
        return values

    ids = (lambda value: type(value) is int and 0 <= value < vocab_size), f"a token id from 0 to {vocab_size - 1}"
    token_ids = column("token_ids", *ids)
    if (count := len(token_ids) - 1) < 1:
        raise ValueError(f"{place}: token_ids needs at least two tokens")
    logprobs = column("logprobs", _is_logprob, "a finite log-probability, 0 or less (not a logit or a loss)", count)
    tops = column("top_ids", *ids, count) if record.get("top_ids") is not None else [None] * count
    rows = zip(token_ids[1:], logprobs, tops, strict=True)
    return Saved(token_ids, [Position(token, {token: logprob}, top) for token, logprob, top in rows])


def _is_logprob(value: Any) -> bool:
    return type(value) in (int, float) and -math.inf < value <= 0
