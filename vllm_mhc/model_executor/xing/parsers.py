"""Xing4.0 reasons and calls tools as GLM-4.7 does, with other tags around the arguments. So this is vLLM's parser
for that model, with those tags."""

import json
from functools import cache
from typing import Any

from vllm.parser.engine.adapters import ParserEngineReasoningAdapter, ParserEngineToolAdapter
from vllm.parser.engine.parser_engine_config import ParserEngineConfig
from vllm.parser.glm47_moe import Glm47MoeParser, glm47_moe_config
from vllm.tool_parsers.utils import find_tool_properties

from vllm_mhc.model_executor.xing.arguments import KEY_START, from_json, may_be_string, read_arguments, read_json_call
from vllm_mhc.model_executor.xing.grammar import GRAMMAR_NAME


def _to_json(text: str, is_partial: bool) -> str:
    return json.dumps(read_arguments(text), ensure_ascii=False) if text.startswith(KEY_START) else text or "{}"


@cache
def _config(thinking: bool) -> ParserEngineConfig:
    glm = glm47_moe_config(thinking)
    return ParserEngineConfig(
        name="xing4_0",
        initial_state=glm.initial_state,
        transitions=glm.transitions,
        terminals={name: str(tag).replace("arg_", "param_") for name, tag in glm.terminals.items()},
        token_id_terminals=glm.token_id_terminals,
        turn_boundary_tokens=frozenset({"<_system>", "<_user>", "<_bot>"}),
        arg_converter=_to_json,
        stream_arg_deltas=False,  # a value's type may not be known before its end
        tool_args_json=False,
        validate_tool_names=True,
    )


class XingParser(Glm47MoeParser):
    def __init__(self, tokenizer: Any, tools: Any = None, **kwargs: Any) -> None:
        # GLM's template has a second switch, `thinking`, which Xing's does not read.
        thinking = bool((kwargs.get("chat_template_kwargs") or {}).get("enable_thinking", True))
        kwargs |= {"chat_template_kwargs": {"enable_thinking": thinking}, "parser_engine_config": _config(thinking)}
        super().__init__(tokenizer, tools, **kwargs)

    def adjust_request(self, request: Any) -> Any:
        # With a SentencePiece tokenizer, vLLM would put spaces around each marker, and so into the answer.
        if hasattr(request, "spaces_between_special_tokens"):
            request.spaces_between_special_tokens = False
        return super().adjust_request(request)

    def _handle_tool_end(self, event: Any, deltas: Any) -> None:
        # A call in JSON has no tag to end its name, so all of it was taken for the name.
        for slot in self._tool_slots[event.tool_index :][:1]:
            if not slot.args and (call := read_json_call(slot.name)):
                slot.name = call[0]
                slot.append_args(json.dumps(call[1], ensure_ascii=False))
        super()._handle_tool_end(event, deltas)

    def _fix_arg_types(self, args_json: str, func_name: str, *others: Any) -> str:
        """vLLM leaves a value as a string unless its schema names another type. Xing's rule is the reverse."""
        schemas = find_tool_properties(self._tools, func_name)
        arguments = {
            key: from_json(value) if isinstance(value, str) and not may_be_string(schemas.get(key)) else value
            for key, value in json.loads(super()._fix_arg_types(args_json, func_name, *others)).items()
        }
        return json.dumps(arguments, ensure_ascii=False)


class XingReasoningParser(ParserEngineReasoningAdapter):
    _parser_engine_cls = XingParser


class XingToolParser(ParserEngineToolAdapter):
    _parser_engine_cls = XingParser
    structural_tag_model = GRAMMAR_NAME
    supports_required_and_named = False  # that is, not as bare JSON
