"""Remote files: downloads that resume at the exact byte, over any transport."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice

import numpy as np

from .._errors import ShardError
from .._tar.buffers import Bytes
from .retries import Patience, Retries
from .source import READ_AHEAD, Range, Stat, changed
from .transport import Reply, Request, Response, Transient, Transport

PARALLEL_RANGES = 16


class RemoteFile:
    seeks_freely = False
    seek_cost = 128 << 10

    def __init__(self, url: str, transport: Transport, patience: Patience) -> None:
        self.url, self.transport, self.patience = url, transport, patience
        self.known: Stat | None = None
        self.ignores_ranges = False

    def stat(self) -> Stat:
        if self.known is None:
            self.read(0, 0)
        assert self.known
        return self.known

    def read(self, start: int, stop: int | None) -> Bytes:
        with closing(Download(self, start, stop)) as download:
            return np.frombuffer(b"".join(download), np.uint8)

    def open(self, start: int = 0, read_ahead: int = READ_AHEAD) -> "Download":
        return Download(self, start, None, read_ahead)

    def read_ranges(
        self, ranges: Sequence[Range], read_ahead: int = READ_AHEAD
    ) -> Generator[Bytes, None, None]:
        """Adjacent ranges share a request, and several requests are under way at a time."""
        runs: deque[list[Range]] = deque()
        for start, stop in ranges:
            if not runs or runs[-1][-1][1] != start:
                runs.append([])
            runs[-1].append((start, stop))
        downloads: deque[Download] = deque()
        try:
            while runs:
                if self.ignores_ranges:
                    _join_ascending(runs, downloads)
                width = 1 if self.ignores_ranges or self.known is None else PARALLEL_RANGES
                for run in islice(runs, len(downloads), width):
                    downloads.append(Download(self, run[0][0], run[-1][1], read_ahead // width))
                yield from _cut(downloads[0], runs.popleft())
                downloads.popleft().close()
        finally:
            for download in downloads:
                download.close()

    def note(self, reply: Reply, request: Request) -> None:
        """Learns the file's identity from the first reply, and holds later ones to it."""
        size, tag = self.known or (None, None)
        for old, new in ((size, reply.size), (tag, reply.tag)):
            if None not in (old, new) and old != new:
                raise changed(self.url)
        self.known = Stat(reply.size if size is None else size, tag or reply.tag)
        self.ignores_ranges |= reply.start < request.start


class Download:
    """A range of a remote file, in pieces. The first request is sent at once."""

    def __init__(
        self, file: RemoteFile, start: int, stop: int | None, read_ahead: int = READ_AHEAD
    ) -> None:
        self.position = start
        self.has_unproven_end = False
        """True once it has ended where the connection may just as well have dropped."""
        self.file = file
        self._request = Request(start, stop, 0, read_ahead)
        self._response: Response = file.transport(self._request)
        self._retries = Retries(file.url, file.patience)
        self._doubtful_end: int | None = None

    def __iter__(self) -> Iterator[bytes]:
        while True:
            try:
                yield from self._receive()
                return
            except Transient as failure:
                self._response.close()
                self._retries.wait(failure, self.position)
            except ShardError as error:
                raise error.in_shard(self.file.url) from None
            failures = self._retries.failures
            self._request = self._request._replace(start=self.position, failures=failures)
            self._response = self.file.transport(self._request)

    def close(self) -> None:
        self._response.close()

    def _receive(self) -> Iterator[bytes]:
        reply = next(self._response)
        assert isinstance(reply, Reply)
        self._retries.is_open = True
        self.file.note(reply, self._request)
        if reply.start > self.position:
            raise Transient("the host sent a later range than was asked for")
        limits = [end for end in (self._request.stop, self.file.stat().size) if end is not None]
        stop, at = min(limits, default=1 << 63), reply.start
        while self.position < stop:
            try:
                piece = next(self._response)
            except StopIteration:
                self._check_end(reply, at)
                return
            assert isinstance(piece, bytes)
            fresh = piece[self.position - at : stop - at]
            at += len(piece)
            if fresh:
                self.position += len(fresh)
                self._retries.failures = 0
                yield fresh

    def _check_end(self, reply: Reply, at: int) -> None:
        """Where nothing marks the end of the file, it takes two responses that end alike."""
        if self.file.stat().size is None and at == self.position:
            if reply.framed or self._doubtful_end == at:
                self.has_unproven_end = not reply.framed
                return
            self._doubtful_end = at
        raise Transient("the connection closed early")


def _join_ascending(runs: deque[list[Range]], downloads: deque[Download]) -> None:
    """For a host that always starts at byte 0: one pass for all that lies ahead."""
    while downloads:
        downloads.pop().close()
    run = runs.popleft()
    while runs and (stop := run[-1][1]) is not None and runs[0][0][0] >= stop:
        run += runs.popleft()
    runs.appendleft(run)


def _cut(download: Download, ranges: list[Range]) -> Iterator[Bytes]:
    pieces = iter(download)
    piece, at = b"", download.position
    for start, stop in ranges:
        parts = []
        while True:
            parts.append(piece[max(0, start - at) : None if stop is None else stop - at])
            if stop is not None and stop <= at + len(piece):
                break
            at += len(piece)
            if not (piece := next(pieces, b"")):
                break
        yield np.frombuffer(b"".join(parts), np.uint8)
