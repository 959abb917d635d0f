"""Remote files: downloads that resume at the exact byte, over any transport."""

from collections import deque
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice
from time import sleep

import numpy as np
from isal.isal_zlib import crc32

from .._errors import ShardError, naming
from .._tar.buffers import Bytes
from .access import Access, protocol_of
from .encoding import DecodingTransport
from .generic import GenericTransport
from .identity import Excerpt, Identity
from .retries import Retries
from .source import READ_AHEAD, Range, Stat, changed
from .transport import Reply, Request, Response, Transient, Transport, reply_of

PARALLEL_RANGES = 16
# Requests in which each of a host's mirrors is likely to have had its turn.
MIRROR_TRIES = 8


class RemoteFile:
    seeks_freely = False
    seek_cost = 128 << 10

    def __init__(self, url: str, access: Access) -> None:
        self.url, self.patience = url, access.patience
        self._is_on_hub = url.startswith(("hf://", f"{access.endpoint}/"))
        self.transport = _transport(url, access, self._is_on_hub)
        self.identity = Identity(url)
        self.ignores_ranges = False
        # The tags that mirrors have given for the file as it is now.
        self._tags_in_use: set[str | None] = set()
        self._do_tags_move = False
        self._version: Stat | None = None

    def stat(self) -> Stat:
        if self.identity.stat is None:
            self.read(0, 0)
        assert self.identity.stat
        return self.identity.stat

    def ask_version(self) -> Response:
        """Sends the request whose answer `note_version` takes."""
        return self.transport(Request(0, 0, 0, 0))

    def note_version(self, answer: Response) -> None:
        """A host that does not answer is taken to have the version that it had before."""
        with closing(answer), suppress(Transient), naming(self.url):
            self.identity.note(reply := reply_of(answer))
            self._version = Stat(reply.size, reply.tag)

    def version(self) -> Stat:
        """What the host had when it was last asked, whereas `stat` stays as it was at first."""
        if self._version is None:
            self._version = self.stat()
        if None in self._version:  # Some hosts tell more in answer to GET than to HEAD.
            tag = self._present_tag(stop=1)
            self._version = Stat(self.stat().size or 0, tag or "")
        return self._version

    def former_stat(self) -> Stat:
        """The first release knew a file on the Hub by its ETag at the CDN."""
        if self.identity.cdn_tag is None and self._is_on_hub:
            self.read(0, 1)
        size, tag = self.stat()
        return Stat(size, self.identity.cdn_tag or tag)

    def answers_to(self, fits: Callable[[Stat], bool]) -> bool:
        stat, latest = self.stat(), self.identity.latest
        if latest and latest.is_tag_steady:
            return fits(stat) or fits(self.former_stat())
        tag = latest.tag if latest else None
        if tag not in self._tags_in_use:
            self._tags_in_use = {tag}
        tags = chain(self._tags_in_use.copy(), self._other_tags())
        return any(fits(Stat(stat.size, tag)) for tag in tags) or self._do_tags_move

    def read(self, start: int, stop: int | None) -> Bytes:
        with closing(Download(self, start, stop)) as download:
            return np.frombuffer(b"".join(download), np.uint8)

    def open(self, start: int = 0, read_ahead: int = READ_AHEAD) -> "Download":
        return Download(self, start, None, read_ahead)

    def read_ranges(
        self,
        ranges: Sequence[Range],
        read_ahead: int = READ_AHEAD,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> Generator[Bytes, None, None]:
        """Adjacent ranges share a request, and several requests are under way at a time.

        A failed request is only tried again while the result `is_wanted`.
        """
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
                width = 1 if self.ignores_ranges or self.identity.stat is None else PARALLEL_RANGES
                share = read_ahead // min(width, len(runs))
                for run in islice(runs, len(downloads), width):
                    downloads.append(Download(self, run[0][0], run[-1][1], share, is_wanted))
                yield from _cut(downloads[0], runs.popleft())
                downloads.popleft().close()
        finally:
            for download in downloads:
                download.close()

    def _present_tag(self, stop: int) -> str | None:
        """A `stop` of 0 asks with HEAD, and 1 with GET."""
        with closing(Download(self, 0, stop)) as download:
            list(download)
        return download.tag

    def _other_tags(self) -> Iterator[str | None]:
        """Asks until each mirror has had its turn, or the tag has proved to move on by itself."""
        if self._do_tags_move:
            return
        early: set[str | None] = set()
        late: set[str | None] = set()
        for found in (early, late):
            if any(tag and not tag.startswith('"') for tag in early):
                sleep(1)  # The tag is a date, which counts whole seconds.
            for stop in (0, *[1] * MIRROR_TRIES):  # HEAD may have a tag of its own.
                found.add(tag := self._present_tag(stop))
                self._tags_in_use.add(tag)
                yield tag
        self._do_tags_move = any(early) and not any(early & late)


class Download:
    """A range of a remote file, in pieces. The first request is sent at once."""

    def __init__(
        self,
        file: RemoteFile,
        start: int,
        stop: int | None,
        read_ahead: int = READ_AHEAD,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self.position = start
        self.has_unproven_end = False
        """True once it has ended where the connection may just as well have dropped."""
        self.tag: str | None = None
        """The tag of the latest reply."""
        self.file = file
        self._request = Request(start, stop, 0, read_ahead)
        self._response: Response = file.transport(self._request)
        self._retries = Retries(file.url, file.patience)
        self._is_wanted = is_wanted
        self._doubtful_end: int | None = None
        self._start, self._is_whole_file = start, (start, stop) == (0, None)
        self._so_far = Excerpt(start, start, 0)
        # For each tag, how much of this download the host is known to have under it.
        self._proven: dict[str | None, Excerpt] = {}

    def __iter__(self) -> Iterator[bytes]:
        while True:
            try:
                yield from self._receive()
                return
            except Transient as failure:
                self._response.close()
                if not self._is_wanted():
                    raise
                self._retries.wait(failure, self.position)
            except ShardError as error:
                raise error.in_shard(self.file.url) from None
            failures = self._retries.failures
            self._request = self._request._replace(start=self.position, failures=failures)
            self._response = self.file.transport(self._request)

    def close(self) -> None:
        self._response.close()
        if self._so_far.stop > self._start:
            self.file.identity.remember(self._so_far)

    def _receive(self) -> Iterator[bytes]:
        reply = reply_of(self._response)
        self._retries.is_open = True
        self.file.identity.note(reply)
        self.file.ignores_ranges |= reply.start < self._request.start
        self.tag = reply.tag
        if reply.start > self.position:
            raise Transient("the host sent a later range than was asked for")
        limits = [end for end in (self._request.stop, self.file.stat().size) if end is not None]
        stop, at = min(limits, default=1 << 63), reply.start
        if self.position < stop and not reply.is_tag_steady:
            self._admit(reply.tag)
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
                if not reply.is_tag_steady:
                    self._record(fresh)
                yield fresh

    def _admit(self, tag: str | None) -> None:
        """Goes on under a tag only if the host has the bytes so far under that tag as well."""
        identity = self.file.identity
        excerpts = identity.in_doubt(tag, self._is_whole_file)
        proven = self._proven.get(tag, Excerpt(self._start, self._start, 0))
        if proven.stop < self.position:
            excerpts.append(
                Excerpt(proven.stop, self.position, self._so_far.checksum, proven.checksum)
            )
        for excerpt in excerpts:
            with closing(_Comparison(self.file, excerpt, {*identity.tags} - {tag})) as comparison:
                comparison.run()
        self._proven[tag] = self._so_far
        if tag not in identity.tags:
            identity.tags.append(tag)

    def _record(self, piece: bytes) -> None:
        self._so_far = Excerpt(self._start, self.position, crc32(piece, self._so_far.checksum))
        self._proven[self.tag] = self._so_far
        self.file.identity.check(self._so_far)

    def _check_end(self, reply: Reply, at: int) -> None:
        """Where nothing marks the end of the file, it takes two responses that end alike."""
        if self.file.stat().size is None and at == self.position:
            if reply.is_framed or self._doubtful_end == at:
                self.has_unproven_end = not reply.is_framed
                return
            self._doubtful_end = at
        raise Transient("the connection closed early")


class _Comparison(Download):
    """Fetches an excerpt again, if it can from a mirror whose tag is not among `others`."""

    def __init__(self, file: RemoteFile, excerpt: Excerpt, others: Container[str | None]) -> None:
        super().__init__(file, excerpt.start, excerpt.stop)
        self._expected, self._checksum, self._others = excerpt.checksum, excerpt.seed, others

    def run(self) -> None:
        deque(self, maxlen=0)
        if self._checksum != self._expected:
            raise changed(self.file.url)

    def _admit(self, tag: str | None) -> None:
        if tag in self._others and self._retries.failures < MIRROR_TRIES:
            raise Transient("another mirror answered")

    def _record(self, piece: bytes) -> None:
        self._checksum = crc32(piece, self._checksum)


def _transport(url: str, access: Access, is_on_hub: bool) -> Transport:
    # aiohttp and huggingface_hub are slow to import, and local shards need neither.
    from .http import HttpTransport
    from .hub import HubTransport
    from .s3 import S3Transport

    if is_on_hub:
        return DecodingTransport(url, HubTransport(url, access))
    if protocol_of(url) in ("http", "https"):
        return DecodingTransport(url, HttpTransport(url, access))
    if protocol_of(url) in ("s3", "s3a"):
        return S3Transport(url, access)
    return GenericTransport(url, access)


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

    def within(start: int, stop: int | None) -> Iterator[bytes]:
        nonlocal piece, at
        while True:
            yield piece[max(0, start - at) : None if stop is None else stop - at]
            if stop is not None and stop <= at + len(piece):
                return
            at += len(piece)
            if not (piece := next(pieces, b"")):
                return

    return (np.frombuffer(b"".join(within(*bounds)), np.uint8) for bounds in ranges)
