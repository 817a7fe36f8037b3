"""The makers' launch line on a real engine, but for MTP, which vLLM's CPU runner does not have."""

import asyncio
import shutil

import openai
import pytest
from sentencepiece import SentencePieceProcessor

from tests.model_executor.xing.chat import PARSER_FLAGS, ask, named, tool
from tests.support.engine import serve

pytestmark = [pytest.mark.engine, pytest.mark.slow]


def test_a_random_model_is_made_to_call_a_tool(chat_folder, tmp_path, reference_backend):
    folder = shutil.copytree(chat_folder, tmp_path / "xing")
    # Once trusted, the checkpoint's own tokenizer is used. This stands in for it, and has no config or model.
    (folder / "remote.py").write_text("from vllm_mhc.hf.xing_tokenizer import Xing4_0Tokenizer\n")
    # Greedy and biased, so that it ends its reasoning at once and writes each marker as one token.
    pieces = SentencePieceProcessor(str(folder / "tokenizer.model"))
    biases = {"</think>": 100, "<tool_call>": 50, "</tool_call>": 50}
    options = {
        "tools": [tool("go", {"to": {"const": "北京"}, "by": {"const": [1]}}, strict=True, required=["to", "by"])],
        "tool_choice": named("go"),
        "logit_bias": {str(pieces.piece_to_id(marker)): bias for marker, bias in biases.items()},
        "temperature": 0,
    }

    async def ask_both_ways(url):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
            return [await ask(client, stream, **options) for stream in (False, True)]

    flags = ["--served-model-name", "xing", "--trust-remote-code", "--enforce-eager", "--max-num-seqs", 4]
    with serve(folder, *flags, *PARSER_FLAGS, env={"HF_MODULES_CACHE": str(tmp_path / "modules")}) as server:
        assert asyncio.run(ask_both_ways(server.url)) == [("", "", [("go", {"to": "北京", "by": [1]})])] * 2
