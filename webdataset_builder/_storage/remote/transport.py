"""One request to any host: what it asks, how its answer is received, and when to try again."""

import asyncio
import math
import os
import random
import re
import ssl
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from queue import Empty, SimpleQueue
from typing import NamedTuple, Protocol, Self, TypeVar

from ..._errors import (
    AccessError,
    MissingShardError,
    RetriesSpentError,
    ShardError,
    TransferError,
    logger,
    public_url,
)
from ..._threads import STOP_INTERVAL, check_stop, pause
from ..access import Patience, longest_silence

T = TypeVar("T")

# Seconds of silence that end a first try. A host may have to fetch a file before it can reply.
SILENCE_BEFORE_REPLY, SILENCE_IN_BODY = 30, 10
LONGEST_DEMANDED_PAUSE = 900
FIRST_PAUSE = 0.05

# This module has its own generator: a retry must not disturb the random numbers of a seeded run.
_jitter = random.SystemRandom()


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
    is_tag_steady: bool = True
    """False if the tag may also change while the file does not, as between mirrors."""
    alias: str | None = None
    """Another tag of the same bytes: the ETag of the Hub's CDN or of GCS, or a Last-Modified."""
    is_framed: bool = True
    """False if a dropped connection would look like the end of the body."""
    is_encoded: bool = False
    """Whether the body is labelled `Content-Encoding: gzip`."""


class Response(Protocol):
    """Yields a `Reply`, then the body in pieces."""

    def __iter__(self) -> Iterator[Reply | bytes]: ...
    def __next__(self) -> Reply | bytes: ...
    def close(self) -> None: ...


Transport = Callable[[Request], Response]


class Transient(Exception):
    """A failure that another try may cure. Its text never holds a URL, which may be signed."""

    def __init__(self, reason: str, status: int = 0, demanded_pause: float | None = None) -> None:
        super().__init__(reason)
        self.status, self.demanded_pause = status, demanded_pause


def reply_of(response: Response) -> Reply:
    reply = next(response)
    assert isinstance(reply, Reply)
    return reply


def http_reply(status: int, headers: Mapping[str, str], request: Request) -> Reply:
    """Reads an answer whose headers can be looked up in lower case, or raises its failure."""
    stated = re.fullmatch(r"bytes[ =](?:(\d+)-\d+|\*)/(\d+|\*)", headers.get("content-range", ""))
    size = int(stated[2]) if stated and stated[2] != "*" else None
    if status == 416:
        return Reply(request.start, request.start if size is None else size, None)
    if status == 200:
        length = headers.get("content-length", "")
        start, size = 0, int(length) if length.isdecimal() else None
    elif status == 206 and stated and stated[1]:
        start = int(stated[1])
    else:
        raise http_failure(status, headers)
    return Reply(
        start,
        size,
        headers.get("etag", "").removeprefix("W/") or headers.get("last-modified"),
        is_framed="content-length" in headers or "chunked" in headers.get("transfer-encoding", ""),
        is_encoded=headers.get("content-encoding", "").lower() in ("gzip", "x-gzip"),
    )


def http_failure(status: int, headers: Mapping[str, str], said: str = "") -> ShardError | Transient:
    """`said` is the host's own explanation, which the Hub and Azure give in a header."""
    reason = f"the host answered HTTP {status}"
    if said := said or headers.get("x-error-message") or headers.get("x-ms-error-code", ""):
        reason += f" ({said!r})"
    if status in (408, 425, 429) or (status >= 500 and status != 501):
        return Transient(reason, status, _demanded_pause(status, headers))
    if headers.get("x-error-code") == "GatedRepo":
        remedy = "Ask for access on the dataset's page, and use a token of that account"
        return AccessError(f"{reason}: the repository is gated", remedy)
    if status in (401, 403):
        remedy = "Pass `token` (or run `hf auth login`) for the Hub, `storage_options` elsewhere"
        return AccessError(f"{reason}: access is denied", remedy)
    if status == 402:
        return TransferError(reason, "Check the plan and the allowances of your account")
    if status in (404, 410):
        return MissingShardError(f"{reason}: there is no such file", "Check the address")
    return TransferError(reason, "Check the address and `storage_options`")


def failure_of(error: BaseException | None) -> ShardError | Transient | None:
    """Reads the error of another library. None unless it is an HTTP status or a lost connection."""
    import aiohttp
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    if error is None:
        return None
    response = getattr(error, "response", error)
    # The names in httpx, requests and Azure's client, in aiohttp, and in gcsfs.
    for name in ("status_code", "status", "code"):
        if isinstance(status := getattr(response, name, None), int) and 400 <= status < 600:
            return http_failure(status, getattr(response, "headers", None) or {})
    if _is_untrusted(error):
        remedy = "Check the address, or name the certificate's authority in SSL_CERT_FILE"
        return TransferError("the host's certificate is not trusted", remedy)
    lost = aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, ConnectionError, TimeoutError
    if isinstance(error, (httpx.TransportError, *lost)):
        return Transient(type(error).__name__)
    # fsspec turns any failure to look a file up into a FileNotFoundError.
    return failure_of(error.__cause__)


def _is_untrusted(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _demanded_pause(status: int, headers: Mapping[str, str]) -> float | None:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    pauses = []
    retry_after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        pauses.append(float(retry_after))
    elif date := parsedate_tz(retry_after):
        pauses.append(mktime_tz(date) - time.time())
    if status == 429 and (quota := parse_ratelimit_headers(headers)):
        # The Hub states its quota in every answer. Only one that is used up is worth waiting out.
        pauses.append(1 + (0 if quota.remaining else quota.reset_in_seconds))
    return min(max(pauses), LONGEST_DEMANDED_PAUSE) if pauses else None


@dataclass
class Retries:
    """The budget of one transfer."""

    url: str
    patience: Patience
    failures: int = 0
    """Failed tries since the last progress."""
    is_open: bool = False
    """Whether the host has answered with the file yet."""

    def wait(self, failure: Transient, offset: int = 0) -> None:
        """Sleeps until the next try is due, or raises if the budget is spent."""
        patience = self.patience
        self.failures += 1
        if self.failures > (patience.read_retries if self.is_open else patience.open_tries - 1):
            setting = f"STREAMING_{'READ' if self.is_open else 'OPEN'}_MAX_RETRIES"
            raise RetriesSpentError(
                f"the transfer failed {self.failures} times in a row, last with: {failure}",
                f"Check the connection, or raise `datasets.config.{setting}`",
                offset=offset,
            ).in_shard(self.url) from None
        longest = {429: patience.rate_limit_pause, 504: patience.unavailable_pause}.get(
            failure.status, patience.read_pause if self.is_open else patience.open_pause
        )
        # A connection that dropped after making progress is worth an immediate try.
        steps = (1 << min(self.failures - 1, 20)) - (not failure.status)
        usual = min(longest, FIRST_PAUSE * steps * _jitter.uniform(1, 1.5))
        seconds, url = max(usual, failure.demanded_pause or 0), public_url(self.url)
        log = logger.warning if seconds >= 1 else logger.info
        log("%r at byte %d: %s; trying again in %.1f s", url, offset, failure, seconds)
        pause(seconds)


def retried(look_up: Callable[[], T], url: str, patience: Patience) -> T:
    """Gives our retries to a request that another library sends, such as a listing."""
    retries = Retries(url, patience)
    while True:
        try:
            return look_up()
        except Exception as error:
            if not isinstance(failure := failure_of(error), Transient):
                raise
            retries.wait(failure)


class Pump:
    """A `Response` that starts at once, and pauses when `request.read_ahead` bytes wait."""

    def __init__(self, request: Request) -> None:
        self._request, self._silence = request, request.silence()
        self._owner = os.getpid()
        self._queue: SimpleQueue[Reply | bytes | Exception] = SimpleQueue()
        # Each count has one writer, so no lock is needed.
        self._received = self._taken = 0
        self._is_paused = False
        # This runs once: on `close`, or else at exit, while the background can still react.
        self._cancel_once = weakref.finalize(self, self._cancel_if_ours)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Reply | bytes:
        if os.getpid() != self._owner:
            raise Transient("the connection stayed with the parent process")
        item = self._take()
        if isinstance(item, Exception):
            raise item
        if isinstance(item, Reply):
            self._silence = self._request.silence(SILENCE_IN_BODY)
        else:
            self._taken += len(item)
        if self._is_paused:
            self._wake()
        return item

    def close(self) -> None:
        self._cancel_once()

    def _take(self) -> Reply | bytes | Exception:
        for _ in range(math.ceil(self._silence / STOP_INTERVAL)):
            check_stop()
            with suppress(Empty):
                return self._queue.get(timeout=STOP_INTERVAL)
        raise Transient(f"the host was silent for {self._silence:g} s")

    def _put(self, item: Reply | bytes) -> None:
        self._received += len(item) if isinstance(item, bytes) else 0
        self._queue.put(item)

    def _must_pause(self) -> bool:
        # The flag is raised before the counts are read, so that no wake-up is missed.
        self._is_paused = True
        self._is_paused = self._received - self._taken > self._request.read_ahead
        return self._is_paused

    def _cancel_if_ours(self) -> None:
        if os.getpid() == self._owner:
            self._cancel()

    def _wake(self) -> None:
        raise NotImplementedError

    def _cancel(self) -> None:
        raise NotImplementedError


class LoopPump(Pump):
    """For aiohttp, which runs on the one event loop that fsspec keeps in each process."""

    def __init__(
        self,
        request: Request,
        items: AsyncGenerator[Reply | bytes, None],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        super().__init__(request)
        self._loop, self._room = loop, asyncio.Event()
        self._task = asyncio.run_coroutine_threadsafe(self._receive(items), loop)

    async def _receive(self, items: AsyncGenerator[Reply | bytes, None]) -> None:
        try:
            async with aclosing(items):
                async for item in items:
                    self._put(item)
                    while self._must_pause():
                        await self._room.wait()
                        self._room.clear()
        except asyncio.CancelledError:
            self._queue.put(Transient("the request was cancelled"))
            raise
        except Exception as error:
            self._queue.put(error)
        else:
            self._queue.put(StopIteration())

    def _wake(self) -> None:
        self._loop.call_soon_threadsafe(self._room.set)

    def _cancel(self) -> None:
        self._task.cancel()
