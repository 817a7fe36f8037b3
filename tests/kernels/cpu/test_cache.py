"""The cache holds a tiny function here. One slow test does the same to the real kernel, across processes."""

import errno
import os
import subprocess
import sys
import tempfile

import numba
import pytest

from vllm_mhc.kernels.cpu import cache

DAMAGE = {
    "emptied": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "one bit": lambda data: data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :],
    "other JSON": lambda data: b"[1]",
}


def triple(value):
    return 3 * value


def was_cached():
    function = cache.cached_cfunc("triple", triple, "int64(int64)")
    assert function.ctypes(14) == 42
    return bool(function.cache_hits)


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc", "*.json"])
def test_a_damaged_file_is_compiled_again_and_replaced(folder, pattern, damage):
    was_cached()
    (path,) = folder.rglob(pattern)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [was_cached(), was_cached()] == [False, True]


def test_an_unwritable_folder_is_named(folder, mhc_log):
    folder.touch()  # a file, in which even root cannot write
    assert [was_cached(), was_cached()] == [False, False]
    assert f"Cannot write to {folder}" in mhc_log.text


def test_the_user_s_folder_serves_a_read_only_installation(monkeypatch, tmp_path):
    (tmp_path / "__pycache__").touch()
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "cache.py"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    assert [was_cached(), was_cached()] == [False, True]


def test_no_temporary_folder(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.devnull)
    assert not was_cached()


def test_a_disk_that_fills_while_numba_saves(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert not was_cached()


@pytest.mark.slow
def test_the_real_kernel_in_processes_that_start_together_on_damaged_code(folder):
    code = """
import torch
from vllm_mhc import ops
from vllm_mhc.kernels.cpu.seam import compile_kernel
print(ops.warm_up(2, 64, torch.float32, "cpu"), compile_kernel("float32", 2, "float32").cache_hits)
"""

    def start(count):
        options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(folder)}, "stdout": subprocess.PIPE, "text": True}
        processes = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(count)]
        return [process.communicate()[0].split() for process in processes]

    assert start(1) == [["cpu", "0"]]
    (path,) = folder.rglob("kernel_*/**/*.nbc")
    good = path.read_bytes()
    path.write_bytes(good[:8192] + bytes(4096) + good[12288:])
    assert [output[:1] for output in start(2)] == [["cpu"]] * 2
    assert start(1) == [["cpu", "1"]] or start(1) == [["cpu", "1"]]  # the first may have to mend a mixture
