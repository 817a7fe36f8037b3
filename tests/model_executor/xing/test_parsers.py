"""Xing4.0's parsers, through the OpenAI client and vLLM's server. The model's output is scripted."""

import asyncio
import json
from contextlib import closing
from importlib.util import find_spec

import httpx
import openai
import pytest

from tests.model_executor.xing.chat import PARSER_FLAGS, Answer, ask, named, tool

PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    tool("now", {}),
    tool("weather", {"city": {"type": "string"}, "days": {"type": "integer"}}),
    tool(
        "book",
        {
            "code": {"type": "string"},
            "price": {"type": "number"},
            "paid": {"type": "boolean"},
            "note": {"type": ["string", "null"]},
            "stops": {"type": "array"},
            "place": {"$ref": "#/$defs/Place"},
            "anything": {},
        },
        **{"$defs": {"Place": PLACE}},
    ),
]
WEATHER = {"city": "北京", "days": 3}
BOOKING = {
    "code": "007",
    "price": 1.5,
    "paid": False,
    "note": None,
    "stops": [{"at": "Zürich", "for": [1, 2]}, "🚆"],
    "place": {"city": "上海"},
    "anything": 12,
}
MISTYPED = {"price": "NaN", "stops": "[1,"}
SOURCE = {"city": '  if a < b:\n\tprint("<param_key>\\n</arg_value>")\n'}


def call(name, arguments, gap=""):
    """As the makers' template writes it."""
    texts = {k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in arguments.items()}
    pairs = "".join(f"{gap}<param_key>{k}</param_key>{gap}<param_value>{v}</param_value>" for k, v in texts.items())
    return f"<tool_call>{name}{pairs}{gap}</tool_call>"


class Served:
    def __init__(self, folder, run):
        from vllm import AsyncEngineArgs
        from vllm.entrypoints.launchers.api_server.app_state import init_app_state
        from vllm.entrypoints.launchers.app import build_app
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        from tests.model_executor.xing.engine_stand_in import EngineStandIn

        if find_spec("vllm.entrypoints.launchers.cli_args"):  # vLLM 0.30
            from vllm.entrypoints.launchers.cli_args import make_arg_parser
        else:
            from vllm.entrypoints.common.cli_args import make_arg_parser

        flags = ["--model", str(folder), "--served-model-name", "xing", "--enforce-eager", *PARSER_FLAGS]
        args = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
        self.engine = EngineStandIn(AsyncEngineArgs.from_cli_args(args).create_engine_config())
        app = build_app(args, ("generate",), self.engine.model_config)
        self._run = run
        run(init_app_state(self.engine, app.state, args, ("generate",)))
        in_process = httpx.AsyncClient(transport=httpx.ASGITransport(app))
        self.client = openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="none", http_client=in_process)

    def ask(self, steps, stream, **options):
        self.engine.steps = steps
        return self._run(ask(self.client, stream, **{"tools": TOOLS, **options}))

    def assert_reads(self, output, expected, **options):
        """Whole, and streamed by one token and by several, as under speculative decoding."""
        ids = self.engine.encode(output)
        assert self.ask([ids], False, **options) == expected
        for size in (1, 2, 5, len(ids)):
            assert self.ask([ids[at : at + size] for at in range(0, len(ids), size)], True, **options) == expected


@pytest.fixture(scope="module")
def served(chat_folder):
    with closing(asyncio.new_event_loop()) as loop:
        yield Served(chat_folder, loop.run_until_complete)
        loop.run_until_complete(loop.shutdown_asyncgens())


OUTPUTS = {
    "text": ("It is 5 < 6, 对.", "It is 5 < 6, 对.", []),
    "no arguments": (call("now", {}), "", [("now", {})]),
    "text, then a call": ("Wait." + call("weather", WEATHER), "Wait.", [("weather", WEATHER)]),
    "typed and nested": (call("book", BOOKING), "", [("book", BOOKING)]),
    "parallel": (
        call("weather", WEATHER) + call("now", {}) + "\n" + call("weather", {"city": "12"}),
        "",
        [("weather", WEATHER), ("now", {}), ("weather", {"city": "12"})],
    ),
    "on lines": (call("weather", WEATHER, "\n"), "", [("weather", WEATHER)]),
    "verbatim": (call("weather", SOURCE), "", [("weather", SOURCE)]),
    "not of its type": (call("book", MISTYPED), "", [("book", MISTYPED)]),
    "unknown tool": (call("erase", {"all": True}) + call("now", {}), "", [("now", {})]),
    "cut off": (call("weather", WEATHER).rpartition("</param_value>")[0], "", [("weather", {"city": "北京"})]),
    "json": (
        f"<tool_call>{json.dumps({'name': 'weather', 'arguments': WEATHER})}</tool_call>"
        f"<tool_call>weather{json.dumps(WEATHER)}</tool_call>",
        "",
        [("weather", WEATHER)] * 2,
    ),
}


@pytest.mark.parametrize("thinking", [True, False], ids=["thinking", "not thinking"])
@pytest.mark.parametrize(("output", "content", "calls"), OUTPUTS.values(), ids=OUTPUTS)
def test_an_answer_reads_the_same_whole_and_streamed(served, output, content, calls, thinking):
    expected = Answer("想 a bit." * thinking, content, calls)
    served.assert_reads("想 a bit.\n</think>" * thinking + output, expected, template={"enable_thinking": thinking})


def test_a_stream_may_be_split_at_any_token(served):
    ids = served.engine.encode("Hm.\n</think>Ok." + call("weather", {"city": "京"}) + call("now", {}))
    expected = Answer("Hm.", "Ok.", [("weather", {"city": "京"}), ("now", {})])
    for at in range(1, len(ids)):
        assert served.ask([ids[:at], ids[at:]], True) == expected


@pytest.mark.parametrize("template", [None, {"thinking": False}], ids=["by default", "despite GLM's switch"])
def test_the_model_thinks_again_in_a_later_turn(served, template):
    messages = [{"role": role, "content": "hi"} for role in ("user", "assistant", "user")]
    served.assert_reads("Hm.\n</think>Yes.", Answer("Hm.", "Yes.", []), messages=messages, template=template)


def test_reasoning_ends_with_a_call_or_with_the_answer(served):
    served.assert_reads("Hm." + call("now", {}), Answer("Hm.", "", [("now", {})]))
    served.assert_reads("Hm, and", Answer("Hm, and", "", []), tools=openai.omit)


def test_tool_choice_none_gives_no_call(served):
    served.assert_reads("Hm.</think>No." + call("now", {}), Answer("Hm.", "No.", []), tool_choice="none")


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [("auto", [True] * 4), ("required", [True, True, True, False]), (named("weather"), [True, False, False, False])],
    ids=["auto", "required", "named"],
)
def test_tool_choice_holds_the_model_to_its_own_format(served, choice, allowed):
    weather = call("weather", WEATHER)
    served.assert_reads(f"Hm.</think>{weather}", Answer("Hm.", "", [("weather", WEATHER)]), tool_choice=choice)
    assert [served.engine.allows(text) for text in (weather, call("now", {}), weather * 2, "No.")] == allowed


def test_a_strict_tool_holds_the_model_to_its_schema(served):
    properties = {"unit": {"enum": ["°C", 0]}, "days": {"type": "integer"}, "place": {"$ref": "#/$defs/Place"}}
    strict = tool("weather", properties, strict=True, required=["unit"], **{"$defs": {"Place": PLACE}})
    good = {"unit": "°C", "days": 3, "place": {"city": "北京"}}
    output = "Ok." + call("weather", good)
    served.assert_reads(f"</think>{output}", Answer("", "Ok.", [("weather", good)]), tools=[strict, TOOLS[0]])
    assert all(map(served.engine.allows, [output, call("weather", {"unit": 0}), call("now", {}), "No."]))
    for bad in ({"days": 3}, good | {"unit": "K"}, good | {"days": "x"}, good | {"place": {}}, good | {"more": 1}):
        assert not served.engine.allows(call("weather", bad))


@pytest.mark.parametrize("is_first", [True, False], ids=["before us", "after us"])
@pytest.mark.parametrize("kind", ["reasoning", "tool"])
def test_the_names_are_left_to_whoever_else_has_them(monkeypatch, kind, is_first):
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    import vllm_mhc

    manager = {"reasoning": ReasoningParserManager, "tool": ToolParserManager}[kind]
    find = getattr(manager, f"get_{kind}_parser")
    theirs, location = find("glm47"), manager.lazy_parsers["glm47"]
    monkeypatch.setattr(manager, f"{kind}_parsers", {})
    monkeypatch.setattr(manager, "lazy_parsers", {})
    plugins = [lambda: manager.register_lazy_module("xing4_0", *location), vllm_mhc.register]
    for plugin in plugins[:: 1 if is_first else -1]:
        plugin()
    assert find("xing4_0") is theirs
    assert find("xing4").__module__.startswith("vllm_mhc.")
