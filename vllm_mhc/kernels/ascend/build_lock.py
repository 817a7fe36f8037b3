"""A limit on the wait for a C++ extension that another process builds.

torch marks a build with a file, and waits until that is gone. A build that was killed leaves it there for ever.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch.utils.file_baton import FileBaton

from vllm_mhc import envs
from vllm_mhc.errors import BackendMissing


def _wait(baton: FileBaton) -> None:
    seconds, path, started = envs.compile_seconds(), baton.lock_file_path, time.time()
    with suppress(FileNotFoundError):
        # Counted from the lock's making, so that an old one costs no wait.
        while time.time() < min(started, os.path.getmtime(path)) + seconds:
            time.sleep(baton.wait_seconds)
        raise BackendMissing(
            f"its build has been locked for over {seconds:g} s. "
            f"If no build is running, delete {path}; otherwise raise {envs.COMPILE_SECONDS}"
        )


@contextmanager
def limited_wait() -> Iterator[None]:
    original = FileBaton.wait
    FileBaton.wait = _wait  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        FileBaton.wait = original  # type: ignore[method-assign]
