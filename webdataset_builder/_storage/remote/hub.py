"""Requests to the Hub, through its own client, and so with its tokens, proxies and trust."""

import logging
import os
import socket
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, httpx  # type: ignore[attr-defined]

from ..._errors import TransferError
from ..access import Access
from .transport import Pump, Reply, Request, Transient, failure_of, http_reply

# An address that is refused, or keeps failing, is given up for a fresh one this often.
FRESH_ADDRESSES = 3
REFUSALS = 400, 401, 403, 404, 410
# Seconds to wait for one of the client's connections before a paused download must give up its own.
POOL_TIMEOUT = 1
THREAD_NAME = "webdataset_builder_download"
# A paused download holds a connection, and the Hub's client has 100 for the whole program.
MOST_PAUSED_THREADS = 48

# httpx logs the address of each request at level INFO, and ours bear signatures.
logging.getLogger(httpx.__name__).addFilter(lambda record: record.threadName != THREAD_NAME)


class ThreadPump(Pump):
    """For the Hub's client, which blocks."""

    def __init__(
        self,
        request: Request,
        receive: Callable[["ThreadPump"], Generator[Reply | bytes, None, None]],
    ) -> None:
        super().__init__(request)
        self.socket: socket.socket | None = None
        """`receive` puts its socket here while it owns it, so that `close` can interrupt a read."""
        self._must_stop = False
        self._room: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.Thread(None, self._receive, THREAD_NAME, [receive], daemon=True)
        self._thread.start()

    def _receive(
        self, receive: Callable[["ThreadPump"], Generator[Reply | bytes, None, None]]
    ) -> None:
        try:
            with closing(receive(self)) as items:
                for item in items:
                    self._put(item)
                    while not self._must_stop and self._must_pause():
                        self._pause()
                    if self._must_stop:
                        raise Transient("the connection was given up to another download")
        except Exception as error:
            self._queue.put(error)
        else:
            self._queue.put(StopIteration())

    def _pause(self) -> None:
        _paused[self] = None
        if len(_paused) > MOST_PAUSED_THREADS:
            free_a_connection()
        self._room.get()
        _paused.pop(self, None)

    def _wake(self) -> None:
        self._room.put(None)

    def _stop(self) -> None:
        self._must_stop = True
        self._wake()

    def _cancel(self) -> None:
        self._stop()
        if connection := self.socket:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        # A fork must not meet the thread as it returns its connection, for which it takes a lock.
        if (connection or self._received) and self._thread is not threading.current_thread():
            self._thread.join(1)


_paused: dict[ThreadPump, None] = {}


def free_a_connection() -> None:
    """Ends the download that has been paused longest. Its reader will resume at the next byte."""
    for pump in list(_paused):
        if _paused.pop(pump, True) is None and pump._owner == os.getpid():
            pump._stop()
            return


class Resolved(NamedTuple):
    address: str
    """Usually signed, and on a CDN. The Hub limits resolves, but not requests to this address."""
    size: int | None
    tag: str | None


class HubTransport:
    def __init__(self, url: str, access: Access) -> None:
        self._endpoint, self._token = access.endpoint, access.options_for("hf")["token"]
        self._url = _resolve_url(url, self._endpoint) if url.startswith("hf://") else url
        self._resolved: Resolved | None = None
        # One for each process: a forked child may find its parent's lock held for ever.
        self._locks: dict[int, threading.Lock] = {}
        self._cdn_tag: str | None = None
        self._does_cdn_tag_vary = False

    def __call__(self, request: Request) -> ThreadPump:
        if huggingface_hub.is_offline_mode():
            raise TransferError("the Hub is off limits in offline mode", "Unset HF_HUB_OFFLINE")
        # Making the client takes a lock, which no background thread may hold during a fork.
        client = huggingface_hub.get_session()
        return ThreadPump(request, partial(self._receive, client, request, self._resolved))

    def _receive(
        self, client: Any, request: Request, earlier: Resolved | None, pump: ThreadPump
    ) -> Generator[Reply | bytes, None, None]:
        try:
            if request.start == request.stop:
                resolved = self._resolve(request, worn=earlier)
                yield Reply(0, resolved.size, resolved.tag)
                return
            worn = earlier if request.failures >= FRESH_ADDRESSES else None
            resolved, response = self._get(client, request, worn)
            with closing(response):
                reply = http_reply(response.status_code, response.headers, request)
                tag = self._tag_behind(reply.tag, resolved, request)
                reply = reply._replace(tag=tag, alias=reply.tag)
                yield from _received(reply, response, pump) if response.is_success else [reply]
        except (HfHubHTTPError, httpx.HTTPError, httpx.InvalidURL) as error:
            if isinstance(error, httpx.PoolTimeout):
                free_a_connection()
            cause = f"the request failed with {type(error).__name__}"
            raise failure_of(error) or TransferError(cause, "Check the address") from None
        except RuntimeError:
            if not client.is_closed:
                raise
            raise Transient("the Hub's client was closed") from None

    def _get(self, client: Any, request: Request, worn: Resolved | None) -> tuple[Resolved, Any]:
        for _ in range(1 + FRESH_ADDRESSES):
            worn = resolved = self._resolve(request, worn)
            is_on_hub = urlsplit(resolved.address)[:2] == urlsplit(self._endpoint)[:2]
            headers = build_hf_headers(token=self._token if is_on_hub else False)
            headers["Accept-Encoding"] = "identity"
            if request.range_header:
                headers["Range"] = request.range_header
            # httpx drops the Authorization header when a redirect leaves the origin.
            get = client.build_request(
                "GET", resolved.address, headers=headers, timeout=_timeout(request)
            )
            if not is_on_hub:  # A program's own client may add a token to every request.
                get.headers.pop("Authorization", None)
            response = client.send(get, stream=True, follow_redirects=True)
            if response.status_code not in REFUSALS:
                break
            response.close()
        return resolved, response

    def _resolve(self, request: Request, worn: Resolved | None) -> Resolved:
        """An address other than `worn`. Requests that need one at the same time share it."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._resolved is None or self._resolved is worn:
                # This is a HEAD with no range, since the Hub would bind the address to a range.
                found = huggingface_hub.get_hf_file_metadata(
                    self._url,
                    self._token,
                    _timeout(request),
                    headers={"Accept": "*/*"},  # Otherwise a file in Xet is described, not located.
                    endpoint=self._endpoint,
                )
                tag = found.etag and f'"{found.etag}"'
                self._resolved = Resolved(urljoin(self._url, found.location), found.size, tag)
            return self._resolved

    def _tag_behind(self, cdn_tag: str | None, resolved: Resolved, request: Request) -> str | None:
        """Only the Hub can tell whether another ETag at the CDN means another file."""
        self._cdn_tag = self._cdn_tag or cdn_tag
        if cdn_tag in (None, self._cdn_tag) or self._does_cdn_tag_vary:
            return resolved.tag
        tag = self._resolve(request, resolved).tag
        self._does_cdn_tag_vary = tag == resolved.tag
        return tag


def _received(reply: Reply, response: Any, pump: ThreadPump) -> Iterator[Reply | bytes]:
    """The reply, then the body. The pump may only cut the connection while bytes are due on it."""
    due = int(response.headers.get("content-length", -1))
    stream = response.extensions.get("network_stream")
    if due and stream and response.http_version != "HTTP/2":  # There, requests share a connection.
        pump.socket = stream.get_extra_info("socket")
    try:
        yield reply
        pieces = iter(response.stream)
        for piece in pieces:
            if not (due := due - len(piece)):
                pump.socket = None
                next(pieces, None)  # A connection is only reused if its body was read to the end.
            yield piece
    finally:
        pump.socket = None


def _timeout(request: Request) -> Any:
    return httpx.Timeout(request.silence(), pool=POOL_TIMEOUT)


def _resolve_url(url: str, endpoint: str) -> str:
    uri = huggingface_hub.parse_hf_uri(url)
    if uri.is_bucket:
        return f"{endpoint}/buckets/{uri.id}/resolve/{quote(uri.path_in_repo)}"
    return huggingface_hub.hf_hub_url(
        uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision, endpoint=endpoint
    )
