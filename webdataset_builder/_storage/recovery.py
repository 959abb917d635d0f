"""A download that resumes at the exact byte after a failure, over any transport."""

from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import closing
from dataclasses import dataclass

from isal.isal_zlib import crc32

from .._errors import ShardError
from .retries import Patience, Retries
from .source import READ_AHEAD, changed
from .transport import Reply, Request, Response, Transient, Transport, reply_of
from .version_guard import Excerpt, VersionGuard

# After this many requests, each of a host's mirrors is likely to have had its turn.
MIRROR_TRIES = 8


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
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self.position = start
        self.has_unproven_end = False
        """True once it has ended where the connection may just as well have dropped."""
        self.tag: str | None = None
        """The tag of the latest reply."""
        self._channel = channel
        self._request = Request(start, stop, 0, read_ahead)
        self._response: Response = channel.transport(self._request)
        self._retries = Retries(channel.url, channel.patience)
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
        if reply.start > self.position:
            raise Transient("the host sent a later range than was asked for")
        limits = [end for end in (self._request.stop, self._channel.size) if end is not None]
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
