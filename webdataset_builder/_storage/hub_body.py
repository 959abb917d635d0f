"""Takes the body of a response from the Hub's client, in large pieces and interruptibly."""

import socket
import ssl
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from .pump import ThreadPump
from .transport import Reply

LONG_BODY = 2 << 20
LARGEST_PIECE = 1 << 18
# Seconds for which bytes gather in the kernel once it has run out of them.
GATHERING = 0.002


def received(reply: Reply, response: Any, pump: ThreadPump) -> Generator[Reply | bytes, None, None]:
    """The reply, then the body. The connection is only touched while bytes are due on it."""
    due = int(response.headers.get("content-length", -1))
    stream = response.extensions.get("network_stream")
    with ExitStack() as connection:
        # In HTTP/2, other requests share the connection.
        if due and stream and response.http_version != "HTTP/2":
            pump.socket = link = stream.get_extra_info("socket")
            connection.callback(setattr, pump, "socket", None)
            if due > LONG_BODY and link and not _is_tunnelled(stream):
                connection.enter_context(_large_reads(stream, link))
        yield reply
        pieces = iter(response.stream)
        for piece in pieces:
            if not (due := due - len(piece)):
                connection.close()
                next(pieces, None)  # A connection is only reused if its body was read to the end.
            yield piece


def _is_tunnelled(stream: Any) -> bool:
    """Through an HTTPS proxy, the socket gives bytes that are still encrypted."""
    return isinstance(stream.get_extra_info("ssl_object"), ssl.SSLObject)


@contextmanager
def _large_reads(stream: Any, link: socket.socket) -> Iterator[None]:
    """Makes each read of the client's also take whatever else has arrived.

    The client would pass every TLS record of 16 kB through all of its layers by itself, which
    costs more than decrypting it. It still parses every byte.
    """
    read, buffer = stream.read, memoryview(bytearray(LARGEST_PIECE))
    has_run_out = False

    def read_more(max_bytes: int, timeout: float | None = None) -> bytes:
        nonlocal has_run_out
        if has_run_out:
            time.sleep(GATHERING)
        first: bytes = read(max_bytes, timeout)
        filled = 0
        # This ends when nothing more has arrived. A failed connection also fails the next read.
        with suppress(OSError):
            link.setblocking(False)
            while filled < len(buffer) and (count := link.recv_into(buffer[filled:])):
                filled += count
        has_run_out = filled < len(buffer)
        return first + buffer[:filled]

    stream.read = read_more
    try:
        yield
    finally:
        del stream.read
