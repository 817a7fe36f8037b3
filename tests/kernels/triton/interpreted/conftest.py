import numpy as np
import pytest
import torch
from triton.runtime import interpreter


@pytest.fixture(autouse=True)
def watchful_interpreter(monkeypatch):
    """A stand-in for compute-sanitizer: every access must lie inside an argument, and new memory holds NaN."""
    spans, patched_modules = [], set()
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang

    def watch_launch(self, *arguments, **options):
        spans[:] = sorted({(t.data_ptr(), t.data_ptr() + t.nbytes) for t in arguments if torch.is_tensor(t)})
        patched_modules.clear()
        with np.errstate(all="ignore"):
            launch(self, *arguments, **options)

    def patch_once(function):
        # The interpreter patches its whole language again on every call, which is most of its time.
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return patch_language(function)

    def watch(name, mask_position):
        access = getattr(interpreter.InterpreterBuilder, name)

        def checked(builder, pointers, *rest):
            addresses = pointers.data[np.broadcast_to(rest[mask_position].data != 0, pointers.data.shape)]
            if addresses.size:
                low, high = addresses.min(), addresses.max()
                assert any(start <= low and high < end for start, end in spans), f"{name} is out of bounds"
            return access(builder, pointers, *rest)

        monkeypatch.setattr(interpreter.InterpreterBuilder, name, checked)

    def poisoned(self, *shape, **options):
        fresh = new_empty(self, *shape, **options)
        return fresh.fill_(torch.nan) if type(fresh) is torch.Tensor and fresh.is_floating_point() else fresh

    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", watch_launch)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    watch("create_masked_load", 0)
    watch("create_masked_store", 1)
