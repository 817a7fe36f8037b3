"""Real vLLM engines for tests, on the CPU host and on loopback only.

vLLM chooses its platform once per process, so import this module before vLLM. To run the same tests on an
accelerator, set VLLM_MHC_CPU_HOST=0.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from unittest import mock

ENVIRONMENT = {
    "VLLM_MHC_CPU_HOST": os.environ.get("VLLM_MHC_CPU_HOST", "1"),
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
os.environ.update(ENVIRONMENT)


@contextmanager
def open_llm(model, **options):
    """An `LLM`, by default eager and in fp32. Its engine runs in this process, as does a lone worker."""
    from vllm import LLM

    defaults = {"dtype": "float32", "enforce_eager": True, "max_num_seqs": 8}
    with (
        # An engine also writes to the environment, which later tests' subprocesses must not inherit.
        mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"),
        # vLLM would start a new interpreter, and import itself again, to inspect each new architecture.
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()),
        # Full collections are nine tenths of the time that a tiny engine takes to start and stop.
        mock.patch("gc.collect"),
    ):
        try:
            llm = LLM(str(model), **{**defaults, **options})
            try:
                yield llm
            finally:
                llm.llm_engine.engine_core.shutdown()
        finally:
            _forget_engine()


def _forget_engine():
    """Drop the process-wide state of an engine, even of one that failed to start."""
    import torch
    from vllm.distributed import cleanup_dist_env_and_memory

    if torch.distributed.is_initialized():
        cleanup_dist_env_and_memory()
    torch.compiler.reset()


@dataclass
class Server:
    url: str  # without /v1
    pid: int  # also its process group
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")


class ServerExited(RuntimeError):
    """`vllm serve` stopped before it was ready. The message holds its log."""


@contextmanager
def serve(*args, env=None, timeout=600):
    """Run `vllm serve ARGS` on a free loopback port, and yield a `Server` once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    vllm = Path(sys.executable).with_name("vllm")
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            [vllm, "serve", *map(str, args), "--host", "127.0.0.1", "--port", str(port)],
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        server = Server(f"http://127.0.0.1:{port}", process.pid, Path(log.name))
        try:
            deadline = time.monotonic() + timeout
            while not _is_healthy(port):
                if process.poll() is not None:
                    raise ServerExited(f"vllm serve exited with status {process.returncode}:\n{server.log}")
                if time.monotonic() > deadline:
                    raise TimeoutError(f"vllm serve was not ready after {timeout} s:\n{server.log}")
                time.sleep(0.5)
            yield server
        finally:
            _stop_group(process)


def _is_healthy(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def _stop_group(process):
    process.terminate()  # vLLM then stops its own processes and frees their shared memory
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
