"""What every kind of remote host implements: one request, with no recovery of its own."""

import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple, Protocol

from .._errors import AccessError, MissingShardError, TransferError

LONGEST_DEMANDED_PAUSE = 900
# Seconds that an unused connection stays open: enough to serve the next request of a busy reader.
KEEP_ALIVE = 1


class Request(NamedTuple):
    start: int
    stop: int | None
    """None reads to the end. `stop == start` asks for the reply alone."""
    failures: int
    """Failed tries since the last progress."""
    read_ahead: int


class Reply(NamedTuple):
    start: int
    """The offset of the first byte that follows: 0 from a host that ignores ranges."""
    size: int | None
    """The size of the whole file."""
    tag: str | None
    """Changes when the file does."""
    framed: bool = True
    """False if a dropped connection would look like the end of the body."""


class Response(Protocol):
    """Yields a `Reply`, then the body in pieces."""

    def __next__(self) -> Reply | bytes: ...
    def close(self) -> None: ...


class Transport(Protocol):
    def __call__(self, request: Request) -> Response: ...


class Transient(Exception):
    """A failure that another try may cure. Its text never holds a URL, which may be signed."""

    def __init__(self, reason: str, status: int = 0, pause: float | None = None) -> None:
        super().__init__(reason)
        self.status, self.pause = status, pause


def http_reply(status: int, headers: Mapping[str, str], request: Request) -> Reply:
    """Reads an HTTP answer, whose header names are given in lower case, or raises its error."""
    stated = re.fullmatch(r"bytes[ =](?:(\d+)-\d+|\*)/(\d+|\*)", headers.get("content-range", ""))
    size = int(stated[2]) if stated and stated[2] != "*" else None
    tag = headers.get("etag", "").removeprefix("W/") or headers.get("last-modified")
    framed = "content-length" in headers or "chunked" in headers.get("transfer-encoding", "")
    if status == 200:
        length = headers.get("content-length", "")
        return Reply(0, int(length) if length.isdecimal() else None, tag, framed)
    if status == 206 and stated and stated[1]:
        return Reply(int(stated[1]), size, tag, framed)
    if status == 416:
        return Reply(request.start, request.start if size is None else size, None)
    reason = f"the host answered HTTP {status}"
    if status in (404, 410):
        raise MissingShardError(f"{reason}: there is no such file", "Check the address")
    if status in (401, 403):
        remedy = "Pass `token` (or run `hf auth login`) for the Hub, `storage_options` elsewhere"
        raise AccessError(f"{reason}: access is denied", remedy)
    if _is_transient(status):
        raise Transient(reason, status, _demanded_pause(status, headers))
    raise TransferError(reason, "Check the address and `storage_options`")


def transient_cause(error: Exception) -> Transient | None:
    """Reads an error of the Hub's client, or of fsspec's. None if another try cannot cure it."""
    response = getattr(error, "response", None)
    if status := getattr(response, "status_code", None):
        pause = _demanded_pause(status, getattr(response, "headers", {}))
        reason = f"the host answered HTTP {status}"
        return Transient(reason, status, pause) if _is_transient(status) else None
    # By name, because the Hub's client has moved from one HTTP library to another.
    names = {kind.__name__ for kind in type(error).__mro__}
    is_lost = names & {"TransportError", "ClientConnectionError", "ConnectionResetError"}
    return Transient(type(error).__name__) if is_lost else None


def idle_timeout(failures: int = 0) -> float:
    """Seconds of silence that end a try: short at first, and never above the Hub client's."""
    from huggingface_hub import constants

    return float(min(constants.HF_HUB_DOWNLOAD_TIMEOUT, 10 << min(failures, 10)))


def range_header(request: Request) -> str | None:
    if request.stop is not None:
        return f"bytes={request.start}-{max(request.start, request.stop - 1)}"
    return f"bytes={request.start}-" if request.start else None


def _is_transient(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status != 501)


def _demanded_pause(status: int, headers: Mapping[str, str]) -> float | None:
    pauses = []
    retry_after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        pauses.append(float(retry_after))
    elif date := parsedate_tz(retry_after):
        pauses.append(mktime_tz(date) - time.time())
    if status == 429 and (reset := re.search(r";\s*t\s*=\s*(\d+)", headers.get("ratelimit", ""))):
        pauses.append(float(reset[1]))
    return min(max(pauses), LONGEST_DEMANDED_PAUSE) if pauses else None
