"""A folder that appears complete or not at all, and never in the place of something else."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory


def require_absent(dest: Path) -> None:
    if os.path.lexists(dest):
        raise FileExistsError(f"{dest} already exists, and is never overwritten; choose a new name")


@contextmanager
def staged(dest: Path, size: int) -> Iterator[Path]:
    """Yield a hidden folder beside `dest`, for about `size` bytes. It becomes `dest` if the block succeeds."""
    dest.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(dest.parent).free) < size:
        raise OSError(errno.ENOSPC, f"{dest} needs {size / 1e6:,.0f} MB, but its disk has {free / 1e6:,.0f} MB free")
    with TemporaryDirectory(prefix=f".{dest.name}.", suffix=".partial", dir=dest.parent) as private:
        folder = Path(private, "model")  # unlike its parent, it gets the user's usual permissions
        folder.mkdir()
        yield folder
        _publish(folder, dest)


def _publish(folder: Path, dest: Path) -> None:
    require_absent(dest)
    dest.mkdir()  # claims the name atomically; a bare rename would replace someone else's empty folder
    try:
        folder.rename(dest)
    except BaseException:
        with suppress(OSError):
            dest.rmdir()
        raise
