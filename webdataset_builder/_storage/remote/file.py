"""A remote file. Its downloads resume at the exact byte, and never splice two versions.

Another size is another version. So is another tag, where tags are steady. A web server's are not:
mirrors disagree, and some hosts give the time of the request. There the bytes decide: what has
been handed out is fetched again under the new tag, and compared by checksum.
"""

import copy
from collections import deque
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple, Self

import numpy as np
from isal.isal_zlib import crc32

from ..._errors import ShardError, naming
from ..._tar.buffers import Bytes
from ..._threads import check_stop, pause
from ..access import CLOUDS, Access, Patience, protocol_of
from ..source import READ_AHEAD, OtherVersion, Range, Stat, changed
from .transport import Reply, Request, Response, Retries, Transient, Transport, reply_of

PARALLEL_RANGES = 16
# After this many requests, each of a host's mirrors is likely to have had its turn.
MIRROR_TRIES = 8
MOST_EXCERPTS = 16
MOST_TAGS = 32


class Excerpt(NamedTuple):
    """Bytes that have been handed out."""

    start: int
    stop: int
    checksum: int
    """Their CRC-32, continued from `seed`."""
    seed: int = 0


class VersionGuard:
    def __init__(self, url: str) -> None:
        self._url = url
        self.stat: Stat | None = None
        """The first size and the first tag that the host gave."""
        self.latest: Reply | None = None
        """The latest reply that had a tag."""
        self.alias: str | None = None
        """The latest alias of a steady tag."""
        self.tags: deque[str | None] = deque(maxlen=MOST_TAGS)
        """The tags under which bytes have been accepted."""
        self.first_excerpt: Excerpt | None = None
        """The first piece that was handed out, which is cheap to compare."""
        self._checksums: dict[tuple[int, int], int] = {}

    def note(self, reply: Reply) -> None:
        size, tag = self.stat or (None, None)
        has_other_size = None not in (size, reply.size) and size != reply.size
        has_other_tag = None not in (tag, reply.tag) and tag != reply.tag
        if has_other_size or (has_other_tag and reply.is_tag_steady):
            raise changed(self._url)
        self.stat = Stat(reply.size if size is None else size, tag or reply.tag)
        self.latest = reply if reply.tag else self.latest
        self.alias = reply.alias if reply.alias and reply.is_tag_steady else self.alias

    def in_doubt(self, tag: str | None, is_whole_file: bool) -> list[Excerpt]:
        """What earlier downloads handed out, and a download under `tag` must agree with."""
        if tag in self.tags or not self.first_excerpt:
            return []
        # A download of the whole file splices nothing, and `check` compares it as it arrives. Once
        # tags are known to vary, comparing everything under each would multiply the traffic.
        if is_whole_file or len(self.tags) > 1:
            return [self.first_excerpt]
        others = (Excerpt(*at, checksum) for at, checksum in self._checksums.copy().items())
        return [self.first_excerpt, *others]

    def check(self, excerpt: Excerpt) -> None:
        """Refuses bytes that differ from those of an earlier download of the same range."""
        if self._checksums.get(excerpt[:2], excerpt.checksum) != excerpt.checksum:
            raise changed(self._url)
        self.first_excerpt = self.first_excerpt or excerpt

    def remember(self, excerpt: Excerpt) -> None:
        self._checksums.setdefault(excerpt[:2], excerpt.checksum)
        for at in list(self._checksums)[:-MOST_EXCERPTS]:
            self._checksums.pop(at, None)


@dataclass
class Channel:
    """What all downloads of one file share: the way to its host, and what they have learned."""

    url: str
    transport: Transport
    patience: Patience
    guard: VersionGuard
    ignores_ranges: bool = False

    @property
    def size(self) -> int | None:
        """The size of the file, if a reply has stated it."""
        return self.guard.stat.size if self.guard.stat else None


class Download:
    """A range of a remote file, in pieces. The first request is sent at once."""

    def __init__(
        self,
        channel: Channel,
        start: int,
        stop: int | None,
        read_ahead: int = READ_AHEAD,
        only_tag: str | None = None,
    ) -> None:
        """With `only_tag`, it takes no byte that comes under another, and raises `OtherVersion`."""
        self.position = start
        self.has_unproven_end = False
        """True once it has ended where the connection may just as well have dropped."""
        self.tag: str | None = None
        """The tag of the latest reply."""
        self._channel = channel
        self._request = Request(start, stop, 0, read_ahead)
        self._response: Response = channel.transport(self._request)
        self._retries = Retries(channel.url, channel.patience)
        self._only_tag, self._other_versions = only_tag, 0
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
                self._retries.wait(failure, self.position)
            except OtherVersion:
                self._response.close()
                self._other_versions += 1
                if self._other_versions == MIRROR_TRIES:
                    raise
            except ShardError as error:
                raise error.in_shard(self._channel.url) from None
            failures = self._retries.failures
            self._request = self._request._replace(start=self.position, failures=failures)
            self._response = self._channel.transport(self._request)

    def close(self) -> None:
        self._response.close()
        if self._so_far.stop > self._start:
            self._channel.guard.remember(self._so_far)

    def _receive(self) -> Iterator[bytes]:
        reply = reply_of(self._response)
        self._retries.is_open = True
        self._channel.guard.note(reply)
        self._channel.ignores_ranges |= reply.start < self._request.start
        self.tag = reply.tag
        if self._only_tag and reply.tag and self._only_tag not in (reply.tag, reply.alias):
            raise OtherVersion
        if reply.start > self.position:
            raise Transient("the host sent a later range than was asked for")
        limits = [end for end in (self._request.stop, self._channel.size) if end is not None]
        stop, at = min(limits, default=1 << 63), reply.start
        if self.position < stop and not reply.is_tag_steady:
            self._admit(reply.tag)
        while self.position < stop:
            check_stop()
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
                self._retries.failures = self._other_versions = 0
                if not reply.is_tag_steady:
                    self._record(fresh)
                yield fresh

    def _admit(self, tag: str | None) -> None:
        """Goes on under a tag only if the host has the bytes so far under that tag as well."""
        guard = self._channel.guard
        excerpts = guard.in_doubt(tag, self._is_whole_file)
        proven = self._proven.get(tag, Excerpt(self._start, self._start, 0))
        if proven.stop < self.position:
            excerpts.append(
                Excerpt(proven.stop, self.position, self._so_far.checksum, proven.checksum)
            )
        for excerpt in excerpts:
            with closing(_Comparison(self._channel, excerpt, {*guard.tags} - {tag})) as comparison:
                comparison.run()
        self._proven[tag] = self._so_far
        if tag not in guard.tags:
            guard.tags.append(tag)

    def _record(self, piece: bytes) -> None:
        self._so_far = Excerpt(self._start, self.position, crc32(piece, self._so_far.checksum))
        self._proven[self.tag] = self._so_far
        self._channel.guard.check(self._so_far)

    def _check_end(self, reply: Reply, at: int) -> None:
        """Where nothing marks the end of the file, it takes two responses that end alike."""
        if self._channel.size is None and at == self.position:
            if reply.is_framed or self._doubtful_end == at:
                self.has_unproven_end = not reply.is_framed
                return
            self._doubtful_end = at
        raise Transient("the connection closed early")


class _Comparison(Download):
    """Fetches an excerpt again, if it can from a mirror whose tag is not among `others`."""

    def __init__(self, channel: Channel, excerpt: Excerpt, others: Container[str | None]) -> None:
        super().__init__(channel, excerpt.start, excerpt.stop)
        self._expected, self._checksum, self._others = excerpt.checksum, excerpt.seed, others

    def run(self) -> None:
        deque(self, maxlen=0)
        if self._checksum != self._expected:
            raise changed(self._channel.url)

    def _admit(self, tag: str | None) -> None:
        if tag in self._others and self._retries.failures < MIRROR_TRIES:
            raise Transient("another mirror answered")

    def _record(self, piece: bytes) -> None:
        self._checksum = crc32(piece, self._checksum)


class RemoteFile:
    seeks_freely = False
    seek_cost = 128 << 10

    def __init__(self, url: str, access: Access) -> None:
        self.url, self._guard = url, VersionGuard(url)
        self._is_on_hub = url.startswith(("hf://", f"{access.endpoint}/"))
        transport = _transport(url, access, self._is_on_hub)
        self._channel = Channel(url, transport, access.patience, self._guard)
        # The tags that mirrors have given for the file as it is now.
        self._tags_in_use: set[str | None] = set()
        self._do_tags_move = False
        self._version: Stat | None = None
        self._only_tag: str | None = None

    @property
    def ignores_ranges(self) -> bool:
        return self._channel.ignores_ranges

    def stat(self) -> Stat:
        if self._guard.stat is None:
            self.read(0, 0)
        assert self._guard.stat
        return self._guard.stat

    def held_to(self, tag: str | None) -> Self:
        """The same file, whose reads give bytes that come with `tag`, or raise `OtherVersion`."""
        held = copy.copy(self)
        held._only_tag = tag
        return held

    def ask_version(self) -> Response:
        """Sends the request whose answer `note_version` takes."""
        return self._channel.transport(Request(0, 0, 0, 0))

    def note_version(self, answer: Response) -> None:
        """A host that does not answer is taken to have the version that it had before."""
        with closing(answer), suppress(Transient), naming(self.url):
            self._guard.note(reply := reply_of(answer))
            if self._version and reply.tag not in (None, self._version.tag):
                self.read(0, 1)  # This compares what was read before, as an uncached pass would.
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
        if self._guard.alias is None and self._is_on_hub:
            self.read(0, 1)
        size, tag = self.stat()
        return Stat(size, self._guard.alias or tag)

    def answers_to(self, fits: Callable[[Stat], bool]) -> bool:
        stat, latest = self.stat(), self._guard.latest
        if latest and latest.is_tag_steady:
            return fits(stat) or fits(self.former_stat())
        tag = latest.tag if latest else None
        if tag not in self._tags_in_use:
            self._tags_in_use = {tag}
        tags = chain(self._tags_in_use.copy(), self._other_tags())
        return any(fits(Stat(stat.size, tag)) for tag in tags) or self._do_tags_move

    def read(self, start: int, stop: int | None) -> Bytes:
        with closing(self._download(start, stop)) as download:
            return np.frombuffer(b"".join(download), np.uint8)

    def open(self, start: int = 0, read_ahead: int = READ_AHEAD) -> Download:
        return self._download(start, None, read_ahead)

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
                width = 1 if self.ignores_ranges or self._guard.stat is None else PARALLEL_RANGES
                share = read_ahead // min(width, len(runs))
                for run in islice(runs, len(downloads), width):
                    downloads.append(self._download(run[0][0], run[-1][1], share))
                yield from _cut(downloads[0], runs.popleft())
                downloads.popleft().close()
        finally:
            for download in downloads:
                download.close()

    def _download(self, start: int, stop: int | None, read_ahead: int = READ_AHEAD) -> Download:
        return Download(self._channel, start, stop, read_ahead, self._only_tag)

    def _present_tag(self, stop: int) -> str | None:
        """A `stop` of 0 asks with HEAD, and 1 with GET."""
        with closing(Download(self._channel, 0, stop)) as download:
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
                pause(1)  # The tag is a date, which counts whole seconds.
            for stop in (0, *[1] * MIRROR_TRIES):  # HEAD may have a tag of its own.
                found.add(tag := self._present_tag(stop))
                self._tags_in_use.add(tag)
                yield tag
        self._do_tags_move = any(early) and not any(early & late)


def _transport(url: str, access: Access, is_on_hub: bool) -> Transport:
    # aiohttp and huggingface_hub are slow to import, and local shards need neither.
    from .hub import HubTransport
    from .web import CloudTransport, DecodingTransport, FileSystemTransport, WebTransport

    if is_on_hub:
        return DecodingTransport(url, HubTransport(url, access))
    if protocol_of(url) in ("http", "https"):
        return DecodingTransport(url, WebTransport(url, access))
    return (CloudTransport if protocol_of(url) in CLOUDS else FileSystemTransport)(url, access)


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
