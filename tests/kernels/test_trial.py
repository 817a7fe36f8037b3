import multiprocessing
from pathlib import Path

import pytest

from tests.kernels.trial_subjects import attempt
from vllm_mhc import envs
from vllm_mhc.errors import BackendCrashed, BackendMissing, BackendWrong


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "log").touch()
    return tmp_path / "log"


def children(log):
    return len(log.read_text().split())


def test_a_pass_is_remembered_for_its_key(log):
    for chip in ("A2", "A2", "A3"):
        attempt(log, "pass", chip=chip)
    assert children(log) == 2


@pytest.mark.parametrize(
    ("behaviour", "kind", "reason", "tries"),
    [
        ("BackendWrong", BackendWrong, r"as told \(delete .*json to try again\)", 1),
        ("CheckpointError", BackendCrashed, "CheckpointError: as told", 1),
        ("abort", BackendCrashed, "status 134: aicore exception", 1),
        ("SIGUSR1", BackendCrashed, "status -", 1),
        ("BackendMissing", BackendMissing, "as told$", 2),
        ("SIGKILL", BackendMissing, "killed by SIGKILL", 2),
    ],
)
def test_a_failure_is_remembered_unless_it_is_the_machine_s(log, behaviour, kind, reason, tries):
    for _ in range(2):
        with pytest.raises(kind, match=reason):
            attempt(log, behaviour)
    assert children(log) == tries


def test_a_hang_is_ended_and_a_longer_limit_tries_again(log, monkeypatch):
    monkeypatch.setenv(envs.COMPILE_SECONDS, "0.5")
    for behaviour in ("hang", "pass"):  # the second is answered from the record
        with pytest.raises(BackendCrashed, match=r"no answer in 0\.5 s"):
            attempt(log, behaviour)
    assert not any(Path("/proc", pid).exists() for pid in log.read_text().split())
    monkeypatch.setenv(envs.COMPILE_SECONDS, "100")
    attempt(log, "pass")


@pytest.mark.parametrize("damage", [b"", b'["pas', b"\xff", b"7", b'["fine", ""]', b"[[], 1]"])
def test_a_damaged_record_means_trying_again(log, damage):
    attempt(log, "pass")
    (record,) = log.parent.rglob("*.json")
    record.write_bytes(damage)
    for _ in range(2):
        attempt(log, "pass")
    assert children(log) == 2


def test_so_does_a_folder_that_cannot_be_written(log):
    log.with_name("cache").touch()
    for _ in range(2):
        attempt(log, "pass")
    assert children(log) == 2


def test_daemon_ranks_that_start_at_once_share_one_child(log):
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=attempt, args=(log, "slow"), daemon=True) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert ([rank.exitcode for rank in ranks], children(log)) == ([0, 0, 0], 1)


@pytest.mark.parametrize("value", ["soon", "0", "inf", "nan"])
def test_a_bad_limit_is_named(log, monkeypatch, value):
    monkeypatch.setenv(envs.COMPILE_SECONDS, value)
    with pytest.raises(ValueError, match=f"{envs.COMPILE_SECONDS} is '{value}'"):
        attempt(log, "pass")
