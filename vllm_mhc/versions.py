"""The releases of vLLM that are tested, and what works on each. Start here to add one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from packaging.version import Version

from vllm_mhc.errors import CheckpointError


class Release(NamedTuple):
    cpu_host: bool  # it has the standalone CPU runner
    any_backbone: bool  # its Transformers backend has the hooks that we use


VLLM_RELEASES = {
    "0.30": Release(cpu_host=False, any_backbone=False),
    "0.35": Release(cpu_host=True, any_backbone=True),
    "0.36": Release(cpu_host=True, any_backbone=True),
}


def release_of(version: str) -> str:
    """The key in VLLM_RELEASES that this version would have."""
    return ".".join(version.split(".")[:2])


def is_too_old(version: str) -> bool:
    release = release_of(version)
    # A build from a source tree without tags calls itself "dev" or 0.1.
    return release != "dev" and Version("0.1") < Version(release) < min(map(Version, VLLM_RELEASES))


@contextmanager
def needing_vllm() -> Iterator[None]:
    """Around code that uses vLLM for an mHC model. On a release that it does not fit, say which ones it does."""
    from vllm import __version__ as version

    needed = f"it needs vLLM {' or '.join(VLLM_RELEASES)}, and on Ascend the vllm-ascend of the same number"
    if is_too_old(version):
        raise CheckpointError(f"vllm-mhc cannot serve mHC models on vLLM {version}: {needed}")
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if release_of(version) in VLLM_RELEASES:
            raise
        raise CheckpointError(f"vllm-mhc does not fit vLLM {version} ({error!r}): {needed}") from error
