"""JSON objects from files that people may have edited."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_mhc.errors import CheckpointError


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
        result[key] = value
    return result


def parse_object(text: str | bytes, origin: str) -> dict[str, Any]:
    """`origin` names the file or line in errors."""
    try:
        value = json.loads(text, object_pairs_hook=_without_conflicts)
    except ValueError as error:
        raise CheckpointError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{origin} holds a JSON {type(value).__name__}; expected an object")
    return value


def write_object(value: Mapping[str, Any], path: Path) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
