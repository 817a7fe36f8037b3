"""How Xing4.0 writes a tool call, and how its arguments become JSON.

    <tool_call>NAME<param_key>KEY</param_key><param_value>VALUE</param_value>...</tool_call>

A string is written bare, and any other value as JSON. Only the tool's schema tells "1" from 1.
"""

import json
import re
from typing import Any

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
KEY_START, KEY_END = "<param_key>", "</param_key>"
VALUE_START, VALUE_END = "<param_value>", "</param_value>"

_KEY = re.compile(rf"{KEY_START}(.*?){KEY_END}\s*{VALUE_START}", re.DOTALL)


def read_arguments(text: str) -> dict[str, str]:
    """The values are as written. One that was cut off is left out."""
    pairs = text.split(VALUE_END)[:-1]
    return {key[1].strip(): pair[key.end() :] for pair in pairs if (key := _KEY.search(pair))}


def read_json_call(text: str) -> tuple[str, dict[str, Any]] | None:
    """The makers' parser also takes NAME{...} and {"name": NAME, "arguments": {...}}, so the model may write them."""
    name, brace, rest = text.partition("{")
    if not isinstance(call := from_json(brace + rest), dict):
        return None
    name = name.strip() or str(call.pop("name", ""))
    is_wrapped = call.keys() in ({"arguments"}, {"parameters"}) and isinstance(next(iter(call.values())), dict)
    return name, call.popitem()[1] if is_wrapped else call


def from_json(text: str) -> Any:
    """The value, or the text itself if it is not JSON."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)  # Python reads NaN and 1e999, which no client could
    except (ValueError, RecursionError):
        return text
    return value


def may_be_string(schema: Any) -> bool:
    """Whether a parameter's schema says so. One that only refers to another, as for a nested model, does not."""
    if not isinstance(schema, dict):
        return False
    types = schema.get("type")
    return (
        "string" in (types if isinstance(types, list) else [types])
        or any(isinstance(value, str) for value in [*(schema.get("enum") or ()), schema.get("const")])
        or any(may_be_string(choice) for key in ("anyOf", "oneOf", "allOf") for choice in schema.get(key) or ())
    )
