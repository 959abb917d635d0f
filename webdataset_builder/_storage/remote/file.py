"""A remote file as a `Source`: its ranges, and which version of it the host has."""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice
from typing import Self

import numpy as np

from ..._errors import naming
from ..._tar.buffers import Bytes
from ..._threads import pause
from ..access import CLOUDS, Access, protocol_of
from ..source import READ_AHEAD, Range, Stat
from .download import MIRROR_TRIES, Channel, Download, VersionGuard
from .transport import Request, Response, Transient, Transport, reply_of

PARALLEL_RANGES = 16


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
    from .clouds import CloudTransport, FileSystemTransport
    from .hub import HubTransport
    from .web import DecodingTransport, WebTransport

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
