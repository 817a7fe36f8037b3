"""One `vllm serve --plugin mhc`, compiled, as its users meet it."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import aiohttp
import httpx
import psutil
import pytest

from tests.model_executor.parity import PROMPTS, SERVER_FLAGS, assert_http_parity
from tests.support.engine import ServerExited, serve

pytestmark = pytest.mark.engine

EXAMPLES = Path(__file__).parents[2] / "examples"
QUESTION = "Tell me a story"
COMPILE_LOGS = {"TORCH_LOGS": "recompiles,graph_breaks", "NUMBA_DEBUG_CACHE": "1"}


@pytest.fixture(scope="module")
def server(mhc_model, tmp_path_factory):
    config = tmp_path_factory.mktemp("serve") / "serve.yaml"
    config.write_text("plugin: mhc\n")
    with serve(mhc_model("llama").folder, "--config", config, *SERVER_FLAGS[2:], env=COMPILE_LOGS) as running:
        yield running


def test_logprobs_match_the_oracle(server, mhc_model):
    assert_http_parity(server, mhc_model("llama").oracle())
    assert server.log.count("Using mHC backend cpu") == 1


def test_the_openai_example(server):
    command = [sys.executable, EXAMPLES / "openai_chat.py", "--url", f"{server.url}/v1", "--max-tokens=8", QUESTION]
    streamed = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONUTF8": "1"})
    body = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 8, "temperature": 0}
    whole = httpx.post(f"{server.url}/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
    assert whole
    assert streamed.splitlines() == f"{whole}\n".splitlines()


async def one_request(session, index):
    """Of every ten requests, one is malformed, one hangs up and four are streamed."""
    body = {"prompt": PROMPTS[index % 4][: 1 + index % 97], "max_tokens": 1 + index % 7, "ignore_eos": True}
    kind = index % 10
    if kind == 0:
        bad = ["{", json.dumps(body | {"max_tokens": -1}), json.dumps(body | {"prompt": [10**6]})][index % 3]
        async with session.post("/v1/completions", data=bad, headers={"Content-Type": "application/json"}) as reply:
            assert reply.status == 400
    elif kind == 1:
        async with session.post("/v1/completions", json=body | {"stream": True, "max_tokens": 100}) as reply:
            await reply.content.readline()
            reply.close()
    elif kind < 6:
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post("/v1/completions", json=body | streaming) as reply:
            *_, usage, done = (await reply.text()).strip().split("\n\n")
            assert done == "data: [DONE]"
            assert json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"] == body["max_tokens"]
    else:
        async with session.post("/v1/completions", json=body) as reply:
            assert (await reply.json())["usage"]["completion_tokens"] == body["max_tokens"]


async def load(url, indices):
    async def client(session, queue):
        for index in queue:
            await one_request(session, index)

    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(120)) as session:
        queue = iter(indices)
        await asyncio.gather(*(client(session, queue) for _ in range(32)))


def resident_bytes(server):
    root = psutil.Process(server.pid)
    return sum(process.memory_info().rss for process in [root, *root.children(recursive=True)])


@pytest.mark.slow
def test_a_mixed_load_loses_nothing_compiles_nothing_and_holds_its_memory(server, mhc_model):
    start_up = server.log
    assert "[cache]" in start_up  # so Numba would tell of a later compile too
    asyncio.run(load(server.url, range(500)))
    settled = resident_bytes(server)
    asyncio.run(load(server.url, range(500, 2000)))
    assert resident_bytes(server) - settled < 32 << 20
    in_service = server.log[len(start_up) :]
    assert not [word for word in ("Recompiling", "Graph break", "[cache]", "Using mHC") if word in in_service]
    assert_http_parity(server, mhc_model("llama").oracle())


def test_the_flag_refuses_a_plain_model(mhc_model):
    with pytest.raises(ServerExited, match="vllm-mhc convert"), serve(mhc_model("llama").plain_folder, "--plugin=mhc"):
        pass
