"""All that differs between Triton 3.6 or later and 3.2, on which vllm-ascend 0.30's triton-ascend is built."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import triton
import triton.language as tl

from vllm_mhc.kernels.triton.cache import CheckedCache

IS_3_2 = not hasattr(tl, "tuple")

if IS_3_2:
    from vllm_mhc.kernels.triton import backport

    backport.install()

INTERPRETED: bool = os.environ.get("TRITON_INTERPRET") == "1" if IS_3_2 else triton.knobs.runtime.interpret
constexpr_function = backport.constexpr_function if IS_3_2 else triton.constexpr_function
# 3.2 looks up every attribute that a kernel names, even in a branch that is not compiled.
nvidia = None if IS_3_2 else tl.extra.cuda


@contextmanager
def checked_cache() -> Iterator[None]:
    """For our own compilations only, and unless the user has chosen a cache manager."""
    if IS_3_2:
        with backport.cache_manager(CheckedCache):
            yield
    else:
        with triton.knobs.cache.scope():
            triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or CheckedCache
            yield
