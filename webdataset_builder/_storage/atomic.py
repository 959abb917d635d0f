"""Files that appear whole or not at all, however many processes write them."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from .._threads import STOP_INTERVAL, check_stop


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
    lock = FileLock(path.with_suffix(".lock"))
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            while not lock.is_locked:
                check_stop()
                with suppress(Timeout):
                    stack.enter_context(lock.acquire(STOP_INTERVAL))
        yield
