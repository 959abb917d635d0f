"""Bytes that came in one pass, in a temporary file that can be read in any order."""

import os
import socket
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import numpy as np

from .._tar.buffers import Bytes
from .local import mapped
from .source import PlainSource, Stat


class Spool(PlainSource):
    """The file has no name, so it vanishes when its last reader closes it or is killed."""

    seeks_freely = True
    seek_cost = sys.maxsize
    ignores_ranges = False

    def __init__(self, url: str, file: IO[bytes]) -> None:
        self.url, self._file = url, file
        self._size = os.fstat(file.fileno()).st_size

    @staticmethod
    def of(url: str, pieces: Iterable[bytes]) -> "Spool":
        with ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile())
            file.writelines(pieces)
            file.flush()
            on_failure.pop_all()
        return Spool(url, file)

    @staticmethod
    def offered(url: str, note: Path) -> "Spool | None":
        """The spool that another process of this machine has offered in `note`, if it lives."""
        with suppress(OSError, ValueError), ExitStack() as on_failure:
            process, descriptor, identity = note.read_text().split(" ", 2)
            # Linux lets a process open the open files of its user's other processes.
            path = f"/proc/{int(process)}/fd/{int(descriptor)}"
            # The numbers may have been reused, for something that it would hurt even to open.
            if _identity(path) == identity:
                file = on_failure.enter_context(open(path, "rb"))
                if _identity(file.fileno()) == identity:
                    on_failure.pop_all()
                    return Spool(url, file)
        return None

    def offer(self, note: Path) -> None:
        with suppress(OSError):
            note.write_text(f"{os.getpid()} {self._file.fileno()} {_identity(self._file.fileno())}")

    def close(self) -> None:
        self._file.close()

    def stat(self) -> Stat:
        return Stat(self._size, None)

    def read(self, start: int, stop: int | None) -> Bytes:
        count = (self._size if stop is None else min(stop, self._size)) - start
        return mapped(self._file.fileno(), start, count) if count > 0 else np.empty(0, np.uint8)


def _identity(file: str | int) -> str:
    status = os.stat(file)
    return repr((socket.gethostname(), status.st_ino, status.st_size, status.st_mtime_ns))
