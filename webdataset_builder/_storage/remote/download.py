"""A download that resumes at the exact byte after a failure, and never splices two versions.

Another size is another version. So is another tag, where tags are steady. A web server's are not:
mirrors disagree, and some hosts give the time of the request. There the bytes decide: what has
been handed out is fetched again under the new tag, and compared by checksum.
"""

from collections import deque
from collections.abc import Container, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from isal.isal_zlib import crc32

from ..._errors import ShardError
from ..._threads import check_stop
from ..access import Patience
from ..source import READ_AHEAD, OtherVersion, Stat, changed
from .transport import Reply, Request, Response, Retries, Transient, Transport, reply_of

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
