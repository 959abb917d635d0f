"""A loopback file server that behaves like a distant one: slow to answer, with one shared link.

For each line on standard input it prints its address and its traffic since the line before.
"""

import contextlib
import json
import re
import sys
import threading
import time
from collections import Counter
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

LATENCY = 0.05  # seconds per request
BANDWIDTH = 100e6  # bytes per second, over all connections
CHUNK = 256 * 1024
CATCH_UP = 0.005  # seconds of idle link that may be made up for, since every sleep overshoots


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # the default of 5 would stall a client that connects in parallel

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder.resolve()
        self._lock = threading.Lock()
        self._link_free_at = 0.0
        self._traffic: Counter[str] = Counter()

    def delay_request(self) -> None:
        with self._lock:
            self._traffic["requests"] += 1
        time.sleep(LATENCY)

    def delay_bytes(self, size: int) -> None:
        with self._lock:
            self._traffic["bytes"] += size
            now = time.monotonic()
            self._link_free_at = max(self._link_free_at, now - CATCH_UP) + size / BANDWIDTH
            wait = self._link_free_at - now
        time.sleep(max(0, wait))

    def take_traffic(self) -> dict[str, int]:
        with self._lock:
            return {name: self._traffic.pop(name, 0) for name in ("requests", "bytes")}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # readers hang up once they have enough
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        self.server.delay_request()
        path = self.server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        if ".." in path.parts or not path.is_file():
            self._send_head(HTTPStatus.NOT_FOUND, 0, {})
            return
        size = path.stat().st_size
        headers = {"Accept-Ranges": "bytes", "ETag": f'"{size}-{path.stat().st_mtime_ns}"'}
        span = byte_range(self.headers.get("Range", ""), size)
        if span is None:
            span = range(size)
            self._send_head(HTTPStatus.OK, size, headers)
        elif span:
            headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
            self._send_head(HTTPStatus.PARTIAL_CONTENT, len(span), headers)
        else:
            headers["Content-Range"] = f"bytes */{size}"
            self._send_head(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, 0, headers)
        if self.command == "GET":
            self._send_body(path, span)

    def do_HEAD(self) -> None:
        self.do_GET()

    def _send_head(self, status: HTTPStatus, length: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_body(self, path: Path, span: range) -> None:
        with path.open("rb") as file:
            for offset in span[::CHUNK]:
                size = min(CHUNK, span.stop - offset)
                self.server.delay_bytes(size)
                self.connection.sendfile(file, offset, size)


def byte_range(header: str, size: int) -> range | None:
    """The bytes that a Range header asks for, or None unless it is one plain range."""
    if match := re.fullmatch(r"bytes=(\d+)-(\d*)", header):
        return range(int(match[1]), min(size, int(match[2] or size) + 1))
    if match := re.fullmatch(r"bytes=-(\d+)", header):
        return range(max(0, size - int(match[1])), size)
    return None


def main() -> None:
    server = Server(Path(sys.argv[1]))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    for _ in sys.stdin:
        print(json.dumps({"url": url, **server.take_traffic()}), flush=True)


if __name__ == "__main__":
    main()
