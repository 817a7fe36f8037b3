import json

import pytest
import torch

from tests.tools.bench.accelerator_stand_in import stand_in_accelerator
from vllm_mhc import cli, envs
from vllm_mhc.cli.bench import OPS
from vllm_mhc.kernels import selection
from vllm_mhc.kernels.backend import Problem
from vllm_mhc.tools.bench import case, runner, timing

PEER = """
from vllm_mhc.errors import BackendCrashed, BackendRefused
from vllm_mhc.kernels.backend import ReferenceBackend

NAME = "peer"

def prepare(case, sample):
    {change}
    return lambda: case.call(ReferenceBackend(case.problem), sample)
"""


@pytest.fixture
def bench(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv(envs.BACKEND, "reference")
    monkeypatch.setattr(case, "MAX_SETS", 3)
    monkeypatch.setattr(runner, "TURN_SECONDS", 1e-9)
    output = tmp_path / "results" / "rows.jsonl"

    def run(*arguments, peer=None):
        if peer is not None:
            (tmp_path / "peer.py").write_text(PEER.format(change=peer))
            arguments += ("--peer", str(tmp_path / "peer.py"))
        defaults = ["bench", "--device", "cpu", "--tokens", "70", "--hidden", "32", "--impl", "vllm_mhc"]
        status = cli.main([*defaults, "--output", str(output), *arguments])
        rows = [json.loads(line) for line in output.read_text().splitlines()] if output.exists() else []
        return status, rows, capsys.readouterr().err

    return run


def test_writes_a_row_for_each_op_and_implementation(bench):
    status, rows, _ = bench("--op", *OPS, "--impl", "vllm_mhc", "copy", "--dtype", "float16", "--streams", "3", peer="")
    assert status == 0
    assert [(row["op"], row["impl"]) for row in rows] == [(op, i) for op in OPS for i in ("vllm_mhc", "copy", "peer")]
    wanted = {"tokens": 70, "hidden": 32, "streams": 3, "dtype": "float16", "backend": "reference"}
    assert wanted.items() <= rows[0].items()
    assert rows[0]["versions"]["torch"] == torch.__version__
    assert all(0 < row["error"] < 1e-3 for row in rows if row["impl"] != "copy")


def test_a_second_run_appends(bench):
    bench()
    assert len(bench()[1]) == 2


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ("sample = sample._replace(h_res=sample.h_res.mT)", 1, "FAILED peer at mhc_post_pre D=32 T=70: wrong results"),
        ("sample = sample._replace(weights=sample.weights._replace(norm_weight=None))", 1, "wrong results"),
        ("x = sample.x.clone(); x[-1, 0, 0] = float('nan'); sample = sample._replace(x=x)", 1, "the error is inf"),
        ("raise KeyError('broken')", 1, "KeyError: 'broken'"),
        ("raise BackendRefused('not this size')", 0, "skipped peer: BackendRefused: not this size"),
        ("raise BackendCrashed('illegal memory access')", 1, "FAILED peer"),
        ("return lambda: __import__('not_installed')", 1, "FAILED peer"),
        ("import not_installed", 0, "skipped peer: ModuleNotFoundError"),
    ],
)
def test_a_peer_that_is_wrong_or_missing_is_never_timed(bench, change, status, message):
    got_status, rows, errors = bench(peer=change)
    assert (got_status, [row["impl"] for row in rows]) == (status, ["vllm_mhc"])
    assert message in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--impl fastest", "--impl has 'fastest'; expected any of vllm_mhc"),
        ("--streams 9", "n = 9 streams"),
        ("--peer missing.py", "missing.py"),
        ("--launch tile", "--launch is 'tile'; expected settings such as"),
        ("--launch tiles=16", "--launch has tiles; expected any of"),
    ],
)
def test_bad_arguments_are_named(bench, arguments, message):
    status, rows, errors = bench(*arguments.split())
    assert (status, rows) == (1, [])
    assert message in errors


@pytest.mark.slow
def test_torch_compile_is_checked_and_timed(bench):
    status, rows, _ = bench("--impl", "torch.compile", "--op", "mhc_post", "--tokens", "2", "3")
    assert (status, [row["tokens"] for row in rows]) == (0, [2, 3])


@pytest.mark.parametrize(("device", "distinct_streams"), [("cpu", 1), ("meta", 128)])
def test_weights_rotate_through_more_than_a_cache_and_streams_do_off_the_cpu(device, distinct_streams):
    one = case.Case("mhc_post_pre", Problem(torch.device(device), torch.bfloat16, 4, 2048), 1)
    sets = case.Inputs(one).sets
    assert one.least_bytes == 10 * 2048 * 2
    assert len({s.x.untyped_storage() for s in sets}) == distinct_streams
    assert len({s.weights.phi.untyped_storage() for s in sets}) == len(sets)
    assert sum(s.weights.phi.nbytes for s in sets) > 60 << 20  # an H200's L2


def test_implementations_take_turns():
    calls = []

    def timer(name, seconds):
        return lambda repeats: calls.append((name, repeats)) or seconds

    times = timing.take_turns({"a": timer("a", 0.25), "b": timer("b", 4)}, calls=2, rounds=2, seconds=2)
    assert calls == [("a", 1), ("b", 1), ("a", 4), ("b", 1), ("a", 4), ("b", 1)]
    assert times == {"a": [0.25, 0.25], "b": [4, 4]}


@pytest.mark.parametrize("kind", ["cuda", "npu"])
def test_every_row_over_a_stand_in_accelerator(bench, monkeypatch, kind):
    stand_in_accelerator(monkeypatch, kind)
    names = ("vllm_mhc", "reference", "copy")
    arguments = ("--device", kind, "--op", *OPS, "--tokens", "1", "3", "--rounds", "1", "--impl", "cann", *names)
    status, rows, errors = bench(*arguments)
    assert (status, "skipped cann: BackendRefused" in errors) == (0, True)
    wanted = [(op, tokens, name) for op in OPS for tokens in (1, 3) for name in names]
    assert [(row["op"], row["tokens"], row["impl"]) for row in rows] == wanted
    assert {row["device"] for row in rows} == {f"stand-in {kind}"}
    assert {row["us"] for row in rows if row["impl"] == "copy"} == {3000}  # one launch


@pytest.mark.parametrize("name", ["vllm_mhc", "cpu"])
def test_a_crashed_backend_fails_the_run_although_serving_would_fall_back(bench, monkeypatch, request, name):
    monkeypatch.delenv(envs.BACKEND)
    monkeypatch.setitem(selection.BACKENDS, "cpu", "vllm_mhc.kernels.backend:Misspelt")
    selection.forget_choices()
    request.addfinalizer(selection.forget_choices)
    status, rows, errors = bench("--impl", name, "copy")
    assert (status, [row["impl"] for row in rows]) == (1, ["copy"])
    assert f"FAILED {name} at mhc_post_pre D=32 T=70: BackendCrashed" in errors


def test_summary_is_a_geometric_mean_for_each_band():
    times = {"vllm": {1: 2, 128: 16, 1024: 30}, "vllm_mhc": {1: 2, 128: 4, 1024: 20}}
    rows = [
        {"op": "mhc_post_pre", "impl": impl, "tokens": tokens, "hidden": 8, "us": us}
        for impl, by_tokens in times.items()
        for tokens, us in by_tokens.items()
    ]
    assert runner.summarize(rows) == [
        "mhc_post_pre, T <= 128: vllm takes 2.00x the time of vllm_mhc (geometric mean of 2; least 1.00x)",
        "mhc_post_pre, T >= 1024: vllm takes 1.50x the time of vllm_mhc (geometric mean of 1; least 1.50x)",
    ]
