"""A folder of shards that appears whole or not at all, and never over other data.

It is written inside a hidden folder beside its final place, and renamed when it is complete. A run
holds a lock in its hidden folder, which the system releases however the run ends. So a hidden
folder whose lock is free was left by a killed run, and the next run clears it.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

PREFIX = ".webdataset-builder-draft-"


class Draft(NamedTuple):
    folder: Path
    """Becomes the output."""
    scratch: Path
    """For temporary files, on the same disk."""


class OutputExistsError(ValueError, FileExistsError):
    """The place of the output is taken."""


@contextmanager
def drafted(output: str | os.PathLike[str]) -> Iterator[Draft]:
    if "://" in os.fspath(output):
        raise ValueError("Shards are written to a local folder. Name one, and upload it then.")
    output = Path(output).expanduser().resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    _clear_abandoned(output.parent)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise _exists(output)
    if os.path.ismount(output):
        raise ValueError(f"{str(output)!r} is a mount point. Name a new folder inside it.")
    home = Path(tempfile.mkdtemp(prefix=PREFIX, dir=output.parent))
    try:
        with FileLock(home / "lock"):
            draft = Draft(home / "output", home / "scratch")
            for folder in draft:
                folder.mkdir()
            yield draft
            _publish(draft.folder, output)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        cause = f"Cannot write {str(output)!r}, and nothing is left of it: {error.strerror}"
        raise OSError(
            error.errno, f"{cause}. Make room, or name a folder on another disk."
        ) from error
    finally:
        shutil.rmtree(home, ignore_errors=True)


def _clear_abandoned(parent: Path) -> None:
    for home in parent.glob(f"{PREFIX}*"):
        # A lock that is held raises `TimeoutError`, and another user's draft `PermissionError`.
        with suppress(OSError):
            # A run makes its scratch folder only once it holds its lock.
            if (home / "scratch").is_dir():
                with FileLock(home / "lock", timeout=0):
                    pass
                shutil.rmtree(home)


def _publish(folder: Path, output: Path) -> None:
    for path in (*folder.iterdir(), folder):
        _sync(path)
    try:
        # Neither call touches a folder that someone has filled in the meantime.
        with suppress(FileNotFoundError):
            output.rmdir()
        folder.rename(output)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise _exists(output) from None
        raise
    _sync(output.parent)


def _sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's names, would survive a power cut."""
    if not path.is_dir():
        with path.open("ab") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Windows, and some network file systems, cannot sync a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exists(output: Path) -> OutputExistsError:
    cause = f"{str(output)!r} exists, and is never overwritten"
    return OutputExistsError(f"{cause}. Name a new folder.")
