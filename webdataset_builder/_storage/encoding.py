"""Undoes the gzip that some hosts wrap around a file, although no request asks for it."""

import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Self

from .._errors import DamagedShardError, public_url
from .compression import GZIP_MAGIC, decompress
from .transport import Reply, Request, Response, Transient, Transport, body_of, reply_of


class DecodingTransport:
    """Offsets and sizes are those of the file, which an encoded body only gives from its start."""

    def __init__(self, url: str, transport: Transport) -> None:
        self.send = transport
        self.is_gzip_file = public_url(url).lower().endswith((".gz", ".tgz"))
        self.has_encoded = False
        self.only_labels = False
        """True for a host that calls a gzip file encoded, and sends it as it is."""

    def __call__(self, request: Request) -> Response:
        return self.send(request) if self.only_labels else _Decoded(self, request)


class _Decoded:
    def __init__(self, host: DecodingTransport, request: Request) -> None:
        self._host, self._request = host, request
        self._response = host.send(request)
        self._items = self._decoded()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Reply | bytes:
        return next(self._items)

    def close(self) -> None:
        self._response.close()

    def _decoded(self) -> Iterator[Reply | bytes]:
        host, request = self._host, self._request
        reply = whole = reply_of(self._response)
        # A range that the host finds past the end may only lie past the end of the encoded file.
        is_past_end = reply.size is not None and reply.size < reply.start + host.has_encoded
        if request.range_header and (reply.is_encoded or is_past_end):
            whole = self._ask_again(request._replace(start=0, stop=None))
        if not whole.is_encoded:
            yield reply if is_past_end else whole
            yield from self._response
            return
        pieces = body_of(self._response)
        head, inflated = _peek(pieces)
        if inflated is None or (host.is_gzip_file and inflated != GZIP_MAGIC):
            host.only_labels = True
            yield self._ask_again(request)
            yield from self._response
            return
        host.has_encoded = True
        # The gzip trailer marks the end, however the body is framed.
        yield whole._replace(size=None, is_framed=True)
        try:
            yield from decompress(chain([head], pieces), "gzip")
        except DamagedShardError:
            raise Transient("the encoded body is cut short or corrupt") from None

    def _ask_again(self, request: Request) -> Reply:
        self._response.close()
        self._response = self._host.send(request)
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
