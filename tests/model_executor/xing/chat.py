"""What the tests of the parsers ask, and how they read the answer."""

import json
from typing import NamedTuple

PARSER_FLAGS = ["--enable-auto-tool-choice", "--reasoning-parser", "xing4_0", "--tool-call-parser", "xing4_0"]


class Answer(NamedTuple):
    reasoning: str
    content: str
    calls: list  # of (name, arguments)


def tool(name, properties, *, strict=False, **schema):
    function = {"name": name, "parameters": {"type": "object", "properties": properties, **schema}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def named(name):
    return {"type": "function", "function": {"name": name}}


async def ask(client, stream, template=None, **options):
    """Through the OpenAI client, and put together from the chunks if it is streamed."""
    options = {"messages": [{"role": "user", "content": "hello"}], **options}
    reply = await client.chat.completions.create(
        model="xing", stream=stream, extra_body={"chat_template_kwargs": template}, **options
    )
    parts = [chunk.choices[0].delta async for chunk in reply] if stream else [reply.choices[0].message]
    calls, ids = {}, set()
    for part in parts:
        for position, call in enumerate(part.tool_calls or ()):
            texts = calls.setdefault(call.index if stream else position, ["", ""])
            texts[0] += call.function.name or ""
            texts[1] += call.function.arguments or ""
            ids.add(call.id)
    assert len(ids - {None}) == len(calls)
    return Answer(
        "".join(getattr(part, "reasoning", None) or "" for part in parts),
        "".join(part.content or "" for part in parts),
        [(name, json.loads(arguments)) for name, arguments in calls.values()],
    )
