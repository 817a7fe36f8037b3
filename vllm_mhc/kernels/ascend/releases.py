"""Which release of each vendor package is installed."""

import re
from importlib import metadata

import torch


def installed(package: str) -> str | None:
    """The version of a Python distribution or of "CANN", or None. All that differs by release starts here."""
    if package == "CANN":
        return (torch.npu.utils.get_cann_version() or None) if hasattr(torch, "npu") else None
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def is_before(package: str, major: int, minor: int) -> bool:
    """False if the version is unknown. A release candidate counts as its release."""
    match = re.match(r"(\d+)\.(\d+)", installed(package) or "")
    return match is not None and (int(match[1]), int(match[2])) < (major, minor)
