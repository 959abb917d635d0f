"""What every kind of remote host implements: one request, with no recovery of its own."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

# Seconds that an unused connection stays open: enough to serve the next request of a busy reader.
KEEP_ALIVE = 1
# Seconds of silence that end a first try. A host may have to fetch a file before it can reply.
SILENCE_BEFORE_REPLY, SILENCE_IN_BODY = 30, 10
LONGEST_SILENCE = 300


class Request(NamedTuple):
    start: int
    stop: int | None
    """None reads to the end. `stop == start` asks for the reply alone."""
    failures: int
    """Failed tries since the last progress."""
    read_ahead: int

    @property
    def range_header(self) -> str | None:
        if self.stop is not None:
            return f"bytes={self.start}-{max(self.start, self.stop - 1)}"
        return f"bytes={self.start}-" if self.start else None

    def silence(self, first: float = SILENCE_BEFORE_REPLY) -> float:
        """The seconds of silence that end this try. They double with each failure."""
        return min(first * (1 << min(self.failures, 10)), longest_silence())


class Reply(NamedTuple):
    start: int
    """The offset of the first byte that follows: 0 from a host that ignores ranges."""
    size: int | None
    """The size of the whole file."""
    tag: str | None
    """Changes when the file does."""
    is_tag_steady: bool = True
    """False if the tag may also change while the file does not, as between mirrors."""
    cdn_tag: str | None = None
    """The ETag at the address that the Hub redirects to."""
    is_framed: bool = True
    """False if a dropped connection would look like the end of the body."""
    is_encoded: bool = False
    """Whether the body is labelled `Content-Encoding: gzip`."""


class Response(Protocol):
    """Yields a `Reply`, then the body in pieces."""

    def __iter__(self) -> Iterator[Reply | bytes]: ...
    def __next__(self) -> Reply | bytes: ...
    def close(self) -> None: ...


class Transport(Protocol):
    def __call__(self, request: Request) -> Response: ...


class Transient(Exception):
    """A failure that another try may cure. Its text never holds a URL, which may be signed."""

    def __init__(self, reason: str, status: int = 0, pause: float | None = None) -> None:
        super().__init__(reason)
        self.status, self.pause = status, pause


def reply_of(response: Response) -> Reply:
    reply = next(response)
    assert isinstance(reply, Reply)
    return reply


def body_of(response: Response) -> Iterator[bytes]:
    """What follows the reply."""
    return (piece for piece in response if isinstance(piece, bytes))


def longest_silence() -> float:
    """`HF_HUB_DOWNLOAD_TIMEOUT` if it is set. Its default is too short for some hosts."""
    from huggingface_hub import constants

    setting = constants.HF_HUB_DOWNLOAD_TIMEOUT
    return LONGEST_SILENCE if setting == constants.DEFAULT_DOWNLOAD_TIMEOUT else setting
