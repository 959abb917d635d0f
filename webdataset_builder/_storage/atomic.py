"""Files that appear whole or not at all, and locks between the processes that write them."""

import errno
import math
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import BaseFileLock, FileLock

from .._threads import pause

LOCK_INTERVAL = 0.01


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.incomplete")
    try:
        with draft.open("wb") as file:
            yield file
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def turn_at(path: Path) -> Iterator[None]:
    """Lets one process at a time make `path`. That only saves work, so it may fail to lock."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.callback(acquired(path.with_suffix(".lock")).release)
        yield


def acquired(path: Path, seconds: float = math.inf) -> BaseFileLock:
    """A lock that ends with its process. Raises TimeoutError if another holds it for `seconds`."""
    lock, end = FileLock(path), time.monotonic() + seconds
    while True:
        try:
            lock.acquire(0)
            return lock
        except NotImplementedError:
            raise OSError(errno.ENOLCK, "its file system has no locks") from None
        except TimeoutError:
            if time.monotonic() >= end:
                raise
        pause(LOCK_INTERVAL)
