"""Remote files: downloads that resume at the exact byte, over any transport."""

import random
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice

import numpy as np

from .._errors import ShardError, TransferError, logger, public_url
from .._tar.spans import Bytes
from .access import Patience
from .source import Range, Stat, changed
from .transport import Reply, Request, Response, Transient, Transport

READ_AHEAD = 8 << 20
PARALLEL_RANGES = 16
FIRST_PAUSE = 0.05

# Its own generator: a retry must not disturb the random numbers of a seeded training run.
_jitter = random.SystemRandom()


class RemoteFile:
    is_local = False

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

    def read_ranges(self, ranges: Sequence[Range]) -> Generator[Bytes, None, None]:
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
                    downloads.append(Download(self, run[0][0], run[-1][1], READ_AHEAD // width))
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
        self._file = file
        self._request = Request(start, stop, 0, read_ahead)
        self._response: Response = file.transport(self._request)
        self._failures = 0
        self._connected = False
        self._doubtful_end: int | None = None

    def __iter__(self) -> Iterator[bytes]:
        while True:
            try:
                yield from self._receive()
                return
            except Transient as failure:
                self._response.close()
                self._pause(failure)
            except ShardError as error:
                raise error.in_shard(self._file.url) from None
            self._request = self._request._replace(start=self.position, failures=self._failures)
            self._response = self._file.transport(self._request)

    def close(self) -> None:
        self._response.close()

    def _receive(self) -> Iterator[bytes]:
        reply = next(self._response)
        assert isinstance(reply, Reply)
        self._connected = True
        self._file.note(reply, self._request)
        if reply.start > self.position:
            raise Transient("the host sent a later range than was asked for")
        limits = [end for end in (self._request.stop, self._file.stat().size) if end is not None]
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
                self._failures = 0
                yield fresh

    def _check_end(self, reply: Reply, at: int) -> None:
        """Where nothing marks the end of the file, it takes two responses that end alike."""
        if self._file.stat().size is None and at == self.position:
            if reply.framed or self._doubtful_end == at:
                return
            self._doubtful_end = at
        raise Transient("the connection closed early")

    def _pause(self, failure: Transient) -> None:
        patience = self._file.patience
        tries = patience.read_tries if self._connected else patience.open_tries
        self._failures += 1
        if self._failures >= max(tries, 1) + self._connected:
            raise TransferError(
                f"the transfer failed {self._failures} times in a row, last with: {failure}",
                "Check the connection, or raise `datasets.config.STREAMING_READ_MAX_RETRIES`",
                offset=self.position,
            ).in_shard(self._file.url) from None
        longest = {429: patience.rate_limit_pause, 504: patience.unavailable_pause}.get(
            failure.status, patience.read_pause if self._connected else patience.open_pause
        )
        # A connection that dropped after making progress is worth an immediate try.
        steps = (1 << min(self._failures - 1, 20)) - (not failure.status)
        pause = max(failure.pause or 0, min(longest, FIRST_PAUSE * steps * _jitter.uniform(1, 1.5)))
        log = logger.warning if pause >= 1 else logger.info
        url = public_url(self._file.url)
        log("%r at byte %d: %s; trying again in %.1f s", url, self.position, failure, pause)
        time.sleep(pause)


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
