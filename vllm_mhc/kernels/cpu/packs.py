"""Keeps packed copies of phi, and lets a call use one only for as long as it is true.

A phi stays the fp32 tensor that it was, so saving, loading and compiled graphs need not know about its copy. It is made
to share its memory, copy-on-write, with a tensor that only we hold. Whatever writes to it, by any alias, or even asks
for an address to write to, makes torch move it. So a phi that is still at its old address still has its old values,
and one that has moved is packed again on its next call.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite.binding import add_symbol
from torch import Tensor

from vllm_mhc.kernels.cpu.foreign import record_at, symbol, words_at
from vllm_mhc.kernels.cpu.packing import Packed
from vllm_mhc.kernels.cpu.simd import inline
from vllm_mhc.log import logger

CAPACITY = 4096

# A copy serves the calls that would run `kernel` on `rows` rows of `hidden` columns for each stream. `first_word` is
# how phi starts: it shows a load through an address that was taken earlier, which torch cannot see.
_ENTRY = np.dtype(
    [(name, "i8") for name in ("kernel", "rows", "hidden", "first_word", "packed_kernel", *Packed._fields)]
)
_ENTRY_SIZE = _ENTRY.itemsize
_entries = np.zeros(CAPACITY, _ENTRY)
# Each entry's phi; -1 where an entry has gone, and 0 past the last. Calls read this without a lock.
_addresses = np.zeros(CAPACITY + 1, "i8")
add_symbol("vllm_mhc_pack_entries", _entries.ctypes.data)
add_symbol("vllm_mhc_pack_addresses", _addresses.ctypes.data)

# Makes the copy of a phi: the first three fields of its entry, its kernel and its tensors. None if it is too coarse.
Packer = Callable[[Tensor], tuple[int, int, int, int, Packed] | None]


def address_of(tensor: Tensor) -> int:
    """`data_ptr` would count as a write. 0 if the storage has been freed."""
    start = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start and start + tensor.storage_offset() * tensor.itemsize


def _first_word(phi: Tensor) -> int:
    return ctypes.c_int64.from_address(address_of(phi)).value


class _Entry:
    """Holds a place in the table while it lives. Without a packer it only says that its phi is a plain one."""

    def __init__(self, phi: Tensor, packer: Packer | None) -> None:
        self.packer, self.shape, self.copy = packer, phi.shape, packer and packer(phi)
        self._original = packer and torch._lazy_clone(phi.detach())  # so nothing else gets phi's old address either
        self._index = int(np.argmax(_addresses <= 0))
        self._address, self._first_word = address_of(phi), _first_word(phi)
        if self._index == CAPACITY:
            if self.copy:
                logger.warning("A phi stays in fp32, which is slower: %d others are in use", CAPACITY)
            self.copy = None
            return
        *problem, kernel, tensors = self.copy or (0, 0, 0, 0, [None] * len(Packed._fields))
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        _entries[self._index] = (*problem, self._first_word, kernel, *pointers)
        _addresses[self._index] = self._address
        weakref.finalize(self, _addresses.put, self._index, -1)

    def is_current(self, phi: Tensor) -> bool:
        return address_of(phi) == self._address and (not self.copy or _first_word(phi) == self._first_word)


_known: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, _Entry]] = weakref.WeakKeyDictionary()  # by offset
_lock = threading.RLock()


def _entry(phi: Tensor) -> _Entry | None:
    return _known.get(phi.untyped_storage(), {}).get(phi.storage_offset())


def _enter(phi: Tensor, packer: Packer | None) -> _Entry:
    entries = _known.setdefault(phi.untyped_storage(), {})
    entries.pop(phi.storage_offset(), None)
    entry = entries[phi.storage_offset()] = _Entry(phi, packer)
    return entry


def _owns_its_storage(phi: Tensor) -> bool:
    """Not if the memory is NumPy's or a file's, which is written behind torch's back, or holds other tensors too."""
    storage = phi.untyped_storage()
    return storage.resizable() and not storage.is_shared() and storage.nbytes() == phi.nbytes and phi.is_contiguous()


def is_packed(phi: Tensor) -> bool:
    entry = _entry(phi)
    return entry is not None and entry.copy is not None and entry.is_current(phi)


def keep_packed(phi: Tensor, packer: Packer) -> bool:
    """Whether it has a copy now."""
    with _lock:
        entry = _entry(phi)
        if entry is None or entry.packer != packer or entry.shape != phi.shape or not entry.is_current(phi):
            if not _owns_its_storage(phi):
                with torch.inference_mode(phi.is_inference()):
                    phi.data = phi.detach().clone(memory_format=torch.contiguous_format)
            entry = _enter(phi, packer)
        return entry.copy is not None


def settle(phi: Tensor) -> None:
    """Before a call from Python: pack a phi again that has changed, or note that it is a plain one."""
    if not _addresses[0]:
        return
    with _lock:
        entry = _entry(phi)
        if entry is None or entry.packer is None:
            if entry is None or not entry.is_current(phi):
                _enter(phi, None)
        elif entry.shape == phi.shape and not entry.is_current(phi):
            if not _owns_its_storage(phi):
                logger.warning("A packed phi is read in fp32 from now on, as NumPy or another process shares it")
            _enter(phi, entry.packer if _owns_its_storage(phi) else None)


@inline
def use_packed(job: Any) -> bool:
    """Point the job at the packed copy of its phi, if there is one. False if its phi may have to be settled."""
    addresses, index = words_at(symbol("vllm_mhc_pack_addresses")), 0
    while addresses[index] and addresses[index] != job.phi:
        index += 1
    if not addresses[index]:
        return index == 0
    entry = record_at(symbol("vllm_mhc_pack_entries") + index * _ENTRY_SIZE, _ENTRY)
    if entry.kernel == job.kernel and entry.rows == job.rows and entry.hidden == job.hidden:
        if entry.first_word != words_at(job.phi)[0]:
            return False
        job.kernel, job.phi = entry.packed_kernel, entry.integers
        job.column_scales, job.row_scales = entry.column_scales, entry.row_scales
    return True
