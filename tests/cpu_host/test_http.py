"""No request stops a server."""

import json
from http.client import HTTPConnection

import pytest

pytest.importorskip("vllm")

from tests.cpu_host.edge_values import HTTP_VALUES, VOCAB_SIZE, try_edges
from tests.support.engine import serve
from tests.support.tiny_models import save_tiny_model

pytestmark = [pytest.mark.engine, pytest.mark.slow]

ROUTES = {
    "completions": {"prompt": "hello"},
    "chat/completions": {"messages": [{"role": "user", "content": "hello"}]},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_tiny_model("llama", tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE, num_hidden_layers=1)
    options = ("--max-model-len", 32, "--max-num-seqs", 8, "--scheduling-policy", "priority", "--enforce-eager")
    with serve(folder, *options) as server:
        yield server


def post(server, route, options):
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    try:
        body = json.dumps({**ROUTES[route], "max_tokens": 2, **options})
        connection.request("POST", f"/v1/{route}", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


@pytest.mark.parametrize("route", ROUTES)
def test_every_request_gets_an_answer_or_a_400(server, route):
    faults = []

    def is_answered(options):
        if "structured_outputs" in options:
            # On any platform vLLM fails a request, and only that one, whose stop tokens leave its grammar no token.
            options.pop("stop_token_ids", None)
        status, text = post(server, route, options)
        if status not in (200, 400) or "InternalServerError" in text:  # a stream's status comes before its error
            faults.append(f"{options!r:.300} got {status}: {text:.200}")
        return status == 200

    answered = try_edges(HTTP_VALUES, is_answered, combinations=150)
    assert not faults, "\n".join(faults[:20])
    assert answered > 75
    assert post(server, route, {"min_tokens": 2, "stop_token_ids": list(range(3, 131))})[0] == 200
    assert post(server, route, {"seed": 2**63 - 1, "n": 2})[0] == 400
    assert post(server, route, {})[0] == 200
