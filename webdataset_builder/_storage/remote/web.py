"""Requests to web servers, through fsspec's session, so that `storage_options` mean the same."""

import os
import ssl
import zlib
from collections.abc import AsyncGenerator, Iterator
from functools import cache
from itertools import chain
from typing import Any, Self

import aiohttp
import fsspec

from ..._errors import DamagedShardError, ShardError, TransferError, public_url
from ..access import KEEP_ALIVE, Access, protocol_of, shared_session
from ..compression import GZIP_MAGIC, decompress
from .transport import (
    LoopPump,
    Reply,
    Request,
    Response,
    Transient,
    Transport,
    failure_of,
    http_reply,
    reply_of,
)

# A redirect may lead to a signed address that has just expired.
TRIES_AFTER_REDIRECT = 3
AIOHTTP_ERRORS = aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError
# The pump watches for silence, and a healthy download may take any time.
RAW_BODY: dict[str, Any] = {"timeout": aiohttp.ClientTimeout(), "auto_decompress": False}


class WebTransport:
    def __init__(self, url: str, access: Access) -> None:
        self._url, self._options = url, access.options_for(protocol_of(url))

    def __call__(self, request: Request) -> LoopPump:
        # A signature may cover the very spelling of the address, so escapes stay as they are.
        is_encoded = self._url.isascii() and " " not in self._url
        options = {"get_client": _new_session, **self._options, "encoded": is_encoded}
        fs = shared_session(fsspec.filesystem("http", **options))
        return LoopPump(request, self._receive(fs, request), fs.loop)

    async def _receive(self, fs: Any, request: Request) -> AsyncGenerator[Reply | bytes, None]:
        try:
            async with await self._send(fs, request) as response:
                reply = http_reply(response.status, response.headers, request)
                time = response.headers.get("last-modified")
                yield reply._replace(is_tag_steady=False, alias=time)
                while response.ok and (piece := await response.content.readany()):
                    yield piece
        except AIOHTTP_ERRORS as error:
            raise aiohttp_failure(error) from None

    async def _send(self, fs: Any, request: Request) -> aiohttp.ClientResponse:
        session: aiohttp.ClientSession = await fs.set_session()
        try:
            url = fs.encode_url(self._url)
        except ValueError:
            raise aiohttp.InvalidURL(self._url) from None
        options = fs.kwargs | RAW_BODY | {"allow_redirects": True, "raise_for_status": False}
        has_own_connector = "get_client" in self._options or "connector" in fs.client_kwargs
        if url.scheme == "https" and not has_own_connector:
            environment = map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR"))
            options.setdefault("ssl", _trust(*environment))
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}

        # Many hosts answer HEAD wrongly or not at all, so only a plausible answer counts.
        if request.start == request.stop and not request.failures:
            response = await session.head(url, headers=headers, **options)
            if response.status in (429, 503) or (response.ok and response.content_length != 0):
                return response
            response.release()

        if request.range_header:
            headers["Range"] = request.range_header
        for _ in range(TRIES_AFTER_REDIRECT):
            response = await session.get(url, headers=headers, **options)
            if response.status != 403 or not response.history:
                break
            response.release()
        return response


def aiohttp_failure(error: Exception) -> ShardError | Transient:
    if isinstance(error, aiohttp.InvalidURL | aiohttp.TooManyRedirects):
        return TransferError(f"the request failed with {type(error).__name__}", "Check the address")
    refusal = failure_of(error) if isinstance(error, aiohttp.ClientConnectorError) else None
    return refusal or Transient(type(error).__name__)


async def _new_session(**settings: Any) -> aiohttp.ClientSession:
    if "connector" not in settings:
        # No limit: a paused download keeps its connection, so waiting for one could last forever.
        settings["connector"] = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE)
    return aiohttp.ClientSession(**{"requote_redirect_url": False, "trust_env": True, **settings})


@cache
def _trust(*environment: str | None) -> ssl.SSLContext:
    """One for each setting of the environment. aiohttp makes its own once, as it is imported."""
    return ssl.create_default_context()


class DecodingTransport:
    """Undoes the gzip that some hosts wrap around a file, although no request asks for it.

    Offsets and sizes are those of the file, which an encoded body only gives from its start.
    """

    def __init__(self, url: str, transport: Transport) -> None:
        self.send = transport
        self.is_gzip_file = public_url(url).lower().endswith((".gz", ".tgz"))
        self.has_encoded = False
        self.only_labels = False
        """True for a host that calls a gzip file encoded, and sends it as it is."""

    def __call__(self, request: Request) -> Response:
        return self.send(request) if self.only_labels else _Decoded(self, request)


class _Decoded:
    def __init__(self, transport: DecodingTransport, request: Request) -> None:
        self._transport, self._request = transport, request
        self._response = transport.send(request)
        self._items = self._decoded()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Reply | bytes:
        return next(self._items)

    def close(self) -> None:
        self._response.close()

    def _decoded(self) -> Iterator[Reply | bytes]:
        transport, request = self._transport, self._request
        reply = whole = reply_of(self._response)
        # A range that the host finds past the end may only lie past the end of the encoded file.
        is_past_end = reply.size is not None and reply.size < reply.start + transport.has_encoded
        if request.range_header and (reply.is_encoded or is_past_end):
            whole = self._ask_again(request._replace(start=0, stop=None))
        if not whole.is_encoded:
            yield reply if is_past_end else whole
            yield from self._response
            return
        pieces = (piece for piece in self._response if isinstance(piece, bytes))
        head, inflated = _peek(pieces)
        if inflated is None or (transport.is_gzip_file and inflated != GZIP_MAGIC):
            transport.only_labels = True
            yield self._ask_again(request)
            yield from self._response
            return
        transport.has_encoded = True
        # The gzip trailer marks the end, however the body is framed.
        yield whole._replace(size=None, is_framed=True)
        try:
            yield from decompress(chain([head], pieces), "gzip")
        except DamagedShardError:
            raise Transient("the encoded body is cut short or corrupt") from None

    def _ask_again(self, request: Request) -> Reply:
        self._response.close()
        self._response = self._transport.send(request)
        return reply_of(self._response)


def _peek(pieces: Iterator[bytes]) -> tuple[bytes, bytes | None]:
    """The first pieces, and the first two bytes that they inflate to, or None if not gzip."""
    head = b""
    for piece in pieces:
        head += piece
        inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)
        try:
            inflated = inflater.decompress(head, len(GZIP_MAGIC))
        except zlib.error:
            return head, None
        if len(inflated) == len(GZIP_MAGIC) or inflater.eof:
            return head, inflated
    raise Transient("the connection closed early")
