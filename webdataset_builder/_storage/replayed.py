"""A remote file that is downloaded once, though it is read from its start and then read again."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from .source import READ_AHEAD, Pieces, Source
from .spool import Spool


class Replayed:
    """Once a pass from the first byte has reached the end, later reads come from a copy of it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._copy: Spool | None = None

    def __getattr__(self, name: str) -> Any:
        """The file keeps its identity, and only the way to its bytes changes."""
        is_read = name in ("read", "read_ranges", "seek_cost")
        return getattr(self._copy if self._copy and is_read else self._source, name)

    def open(self, start: int = 0, read_ahead: int = READ_AHEAD) -> Pieces:
        if self._copy:
            return self._copy.open(start)
        pieces = self._source.open(start, read_ahead)
        return pieces if start else _Recorded(pieces, self)

    def keep(self, file: IO[bytes]) -> None:
        self._copy = Spool(self._source.url, file)

    def close(self) -> None:
        if self._copy:
            self._copy.close()


class _Recorded:
    def __init__(self, pieces: Pieces, owner: Replayed) -> None:
        self._pieces, self._owner = pieces, owner
        self._file: IO[bytes] | None = tempfile.TemporaryFile()  # noqa: SIM115

    @property
    def position(self) -> int:
        return self._pieces.position

    @property
    def has_unproven_end(self) -> bool:
        return self._pieces.has_unproven_end

    def __iter__(self) -> Iterator[bytes]:
        for piece in self._pieces:
            try:
                if self._file:
                    self._file.write(piece)
                    self._file.flush()
            except OSError:  # A full disk only costs the second download.
                self._discard()
            yield piece
        if self._file:
            self._owner.keep(self._file)
            self._file = None

    def close(self) -> None:
        self._pieces.close()
        self._discard()

    def _discard(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._file = None
