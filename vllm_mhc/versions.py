"""The releases of vLLM that are tested, and what works on each. Start here to add one."""

from typing import NamedTuple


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
