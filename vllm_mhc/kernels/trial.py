"""Call a function in a child process with a time limit, and remember on disk how that went.

A fault or a hang then costs the child and not the caller. The child is a fresh interpreter: vLLM's workers are daemons,
which `multiprocessing` lets have no children, and a fork would inherit the device's state.
"""

import fcntl
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from vllm_mhc import envs
from vllm_mhc.errors import BackendCrashed, BackendMissing, BackendRefused, BackendWrong
from vllm_mhc.log import logger

_ERRORS = {"missing": BackendMissing, "refused": BackendRefused, "crashed": BackendCrashed, "wrong": BackendWrong}
_LASTING = ("passed", "crashed", "wrong")  # the others depend on the state of the machine
_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM)
_GRACE_SECONDS = 10
_CHILD = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as t; t._child(*sys.argv[2:])"


class Outcome(NamedTuple):
    kind: str
    reason: str = ""


def run(target: str, arguments: list[Any], key: dict[str, Any]) -> None:
    """Raise a BackendError unless "module:function" returns. `key` holds all that the outcome depends on."""
    seconds = envs.compile_seconds()
    name = hashlib.sha256(json.dumps([target, seconds, key], sort_keys=True).encode()).hexdigest()
    record = envs.cache_folder() / "trials" / f"{name}.json"
    # Of several ranks that start at once, one tries and the others read its record, so they agree.
    with _taking_turns(record.with_suffix(".lock"), seconds + _GRACE_SECONDS):
        if (outcome := _read(record)) is None:
            logger.info("Trying mHC's Triton kernels in a child process, for up to %g s", seconds)
            outcome = _in_child(target, arguments, seconds)
            if outcome.kind in _LASTING:
                with suppress(OSError):
                    record.write_text(json.dumps(outcome))
    if outcome.kind != "passed":
        advice = f" (delete {record} to try again)" if os.path.isfile(record) else ""
        raise _ERRORS[outcome.kind](f"in a child process: {outcome.reason}{advice}")


def _read(path: Path) -> Outcome | None:
    try:
        outcome = Outcome(*json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        return None
    return outcome if outcome.kind in ("passed", *_ERRORS) else None


@contextmanager
def _taking_turns(lock: Path, seconds: float) -> Iterator[None]:
    """The system frees this lock when its holder dies. If it cannot be had in time, or at all, we go on without."""
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        with suppress(OSError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(lock.open("a"))
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.1)
        yield


def _in_child(target: str, arguments: list[Any], seconds: float) -> Outcome:
    # Output goes to a file, because a pipe stays open for as long as any compiler that the child started.
    with TemporaryDirectory(prefix="vllm-mhc-") as folder, Path(folder, "output").open("w+b") as output:
        answer, paths = Path(folder, "answer"), json.dumps(sys.path, default=str)
        command = [sys.executable, "-c", _CHILD, paths, target, json.dumps(arguments), str(answer), str(seconds)]
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            return Outcome("crashed", f"no answer in {seconds:g} s, the limit that {envs.COMPILE_SECONDS} sets")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver cannot die
                child.wait(_GRACE_SECONDS)
        if -status in _SENT_FROM_OUTSIDE:
            return Outcome("missing", f"it was killed by {signal.Signals(-status).name}, perhaps for lack of memory")
        output.seek(0)
        last_words = " ".join(output.read()[-500:].decode(errors="replace").split())
        return _read(answer) or Outcome("crashed", f"it ended with status {status}: {last_words}")


def _child(target: str, arguments: str, answer: str, seconds: str) -> None:
    signal.alarm(int(float(seconds)) + _GRACE_SECONDS)  # ends this process even if its parent is gone
    outcome = Outcome("passed")
    try:
        resolve_name(target)(*json.loads(arguments))
    except Exception as error:  # vendor libraries and compilers fail with any type
        kinds = (Outcome(kind, str(error)) for kind, declared in _ERRORS.items() if isinstance(error, declared))
        outcome = next(kinds, Outcome("crashed", f"{type(error).__name__}: {error}"))
    Path(answer).write_text(json.dumps(outcome))
    os._exit(0)  # the runtime's own shutdown may wait for a device that has faulted
