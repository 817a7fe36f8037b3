"""Triton fails without a writable cache, and loads whatever machine code it finds in one. This cache does neither."""

import hashlib
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from triton.runtime.cache import FileCacheManager

_DIGEST = ".sha256"


@cache
def _process_folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="vllm-mhc-")


def _digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _is_intact(path: str) -> bool:
    try:
        return Path(path + _DIGEST).read_bytes() == _digest(path)
    except OSError:
        return False


class CheckedCache(FileCacheManager):
    """Each file has its digest beside it. What cannot be written goes to a folder that ends with the process."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        try:
            super().__init__(key, override, dump)
        except OSError:
            self._use_process_folder()

    def _use_process_folder(self) -> None:
        self.cache_dir = str(Path(_process_folder().name, self.key))

    def has_file(self, filename: str) -> bool:
        return _is_intact(str(Path(self.cache_dir, filename)))

    def get_group(self, filename: str) -> dict[str, str] | None:
        group = super().get_group(filename)
        return group if group and all(map(_is_intact, group.values())) else None

    def _put_with_digest(self, data: object, filename: str) -> str:
        path = super().put(data, filename)
        super().put(_digest(path), filename + _DIGEST)
        return path

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        try:
            return self._put_with_digest(data, filename)
        except OSError:
            self._use_process_folder()
            return self._put_with_digest(data, filename)
