"""Holds a host to one version of a file, so that two versions are never spliced.

Another size is another file. So is another tag, where tags are steady. A web server's are not:
mirrors disagree, and some hosts give the time of the request. There the bytes decide: what has
been handed out is fetched again under the new tag, and compared by checksum.
"""

from collections import deque
from typing import NamedTuple

from .source import Stat, changed
from .transport import Reply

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
        self.cdn_tag: str | None = None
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
        self.cdn_tag = reply.cdn_tag or self.cdn_tag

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
