"""The grammar that holds the model to its own call format, where a request forces a call or has a strict tool."""

import json
from typing import Any

from vllm.tool_parsers.structural_tag_registry import register_vllm_structural_tag
from xgrammar import StructuralTag
from xgrammar.openai_tool_call_schema import FunctionToolParam

from vllm_mhc.model_executor.xing.arguments import (
    CALL_END,
    CALL_START,
    KEY_END,
    KEY_START,
    VALUE_END,
    VALUE_START,
    may_be_string,
)

GRAMMAR_NAME = "vllm_mhc_xing4_0"

Format = dict[str, Any]  # in xgrammar's language of structural tags

_TEXT: Format = {"type": "any_text", "excludes": [CALL_START, CALL_END, KEY_START, KEY_END, VALUE_START, VALUE_END]}


@register_vllm_structural_tag(GRAMMAR_NAME)
def _calls(tools: list[FunctionToolParam], builtin_tools: object, choice: str, *_: object) -> StructuralTag:
    """vLLM applies it once the reasoning has ended. For a "forced" choice, `tools` has that tool alone."""
    tags = [
        {"type": "tag", "begin": CALL_START + tool.function.name, "content": _arguments(tool), "end": CALL_END}
        for tool in tools
    ]
    if choice == "auto":
        calls: Format = {"type": "triggered_tags", "triggers": [CALL_START]}
    else:
        calls = {"type": "tags_with_separator", "separator": "", "at_least_one": True}
    return StructuralTag.model_validate({"format": {**calls, "tags": tags, "stop_after_first": choice == "forced"}})


def _arguments(tool: FunctionToolParam) -> Format:
    if not tool.function.strict:
        return {"type": "star", "content": _pair(_TEXT, _TEXT)}
    schema = tool.function.parameters or {}
    definitions: dict[str, Any] = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    pairs = []
    for key, parameter in schema.get("properties", {}).items():
        pair = _pair(_exactly(key), _value(parameter, definitions))
        pairs.append(pair if key in schema.get("required", ()) else {"type": "optional", "content": pair})
    return {"type": "sequence", "elements": pairs} if pairs else _exactly("")


def _value(schema: Any, definitions: dict[str, Any]) -> Format:
    if not isinstance(schema, dict):
        return _TEXT
    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else []):
        texts = [choice if isinstance(choice, str) else json.dumps(choice, ensure_ascii=False) for choice in choices]
        return {"type": "or", "elements": [_exactly(text) for text in texts]}
    return _TEXT if may_be_string(schema) else {"type": "json_schema", "json_schema": {**schema, **definitions}}


def _pair(key: Format, value: Format) -> Format:
    return {
        "type": "sequence",
        "elements": [
            {"type": "tag", "begin": KEY_START, "content": key, "end": KEY_END},
            {"type": "tag", "begin": VALUE_START, "content": value, "end": VALUE_END},
        ],
    }


def _exactly(text: str) -> Format:
    return {"type": "const_string", "value": text}
