"""Keeps Numba's compiled kernels between processes.

Numba fails without a writable folder, and runs whatever machine code it finds in one. So it works in a private
folder, which gets a copy of the kept files only if they match their digests.
"""

import hashlib
import json
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import numba

from vllm_mhc import envs
from vllm_mhc.log import logger

_DIGESTS = "digests.json"
_config_lock = Lock()

# Numba's cache sees changes to a function's file and closure, but not to the files that it calls into.
_code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
SOURCES = int.from_bytes(hashlib.sha256(_code).digest()[:4], "little")

Files = dict[str, bytes]  # by path within a folder


def _roots() -> list[Path]:
    """Where Numba would look, in its order."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "vllm-mhc")]
    return [Path(__file__).with_name("__pycache__"), envs.cache_folder()]


def _digests(files: Files) -> bytes:
    return json.dumps({name: hashlib.sha256(data).hexdigest() for name, data in files.items()}).encode()


def _read_intact(folder: Path) -> Files:
    """All of the folder's files, or none."""
    with suppress(OSError, ValueError, TypeError):
        digests = (folder / _DIGESTS).read_bytes()
        files = {name: (folder / name).read_bytes() for name in json.loads(digests)}
        if _digests(files) == digests:
            return files
    return {}


def _write(folder: Path, files: Files) -> None:
    for name, data in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(uuid.uuid4().hex)
        try:
            unfinished.write_bytes(data)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


def _keep(files: Files, folders: list[Path]) -> None:
    """Processes that write at once may leave a mixture, which fails its digests and is replaced by the next."""
    for folder in folders:
        with suppress(OSError):
            _write(folder, {**files, _DIGESTS: _digests(files)})
            return
    logger.warning(
        "Cannot write to %s, so the CPU kernel is compiled at every start. Set NUMBA_CACHE_DIR.", folders[-1]
    )


def _compile_beside(files: Files, compile_cached: Callable[[], Any]) -> tuple[Any, Files]:
    """The kernel, and Numba's files afterwards."""
    with TemporaryDirectory(prefix="vllm-mhc-") as private:
        _write(Path(private), files)
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, private
        try:
            kernel = compile_cached()
        finally:
            numba.config.CACHE_DIR = usual
        paths = sorted(Path(private).rglob("*.nb?"))
        return kernel, {str(path.relative_to(private)): path.read_bytes() for path in paths}


def cached_cfunc(name: str, function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    """`numba.cfunc(signature, cache=True)(function)`, compiled again if the cache is of no use."""
    entry = f"{name}-{sys.implementation.cache_tag}-numba-{numba.__version__}"
    with _config_lock:
        folders = [root / entry for root in _roots()]
        # A read-only folder may hold older kernels than the one that was written instead.
        kept = {name: data for folder in folders for name, data in _read_intact(folder).items()}
        try:
            kernel, files = _compile_beside(kept, lambda: numba.cfunc(signature, cache=True, **options)(function))
        except OSError:  # not even a temporary folder can be written
            return numba.cfunc(signature, **options)(function)
    if not kernel.cache_hits:
        _keep(files, folders)
    return kernel
