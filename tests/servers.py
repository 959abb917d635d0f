"""Real servers on loopback: HTTP, S3, and stand-ins for the Hub, GCS and Azure. All take faults.

with serve(folder) as server:
    server.script(Fault(cut=1000), Fault(status=503))
    server.url("a.tar"), server.requests, server.bytes_sent
"""

import base64
import hashlib
import hmac
import http.client
import json
import logging
import re
import select
import socket
import ssl
import struct
import threading
import time
from collections import deque
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.sax.saxutils import escape

PIECE = 1 << 16


class Request(NamedTuple):
    method: str
    path: str
    """Unquoted, and without the query."""
    range: str | None
    headers: Any
    query: str


@dataclass(frozen=True)
class Fault:
    status: int | None = None
    """Answers with this status instead. 0 closes the connection without an answer."""
    headers: dict = field(default_factory=dict)
    """Added to the answer's. None removes one."""
    body: bytes = b""
    """Comes with `status`."""
    delay: float = 0
    """Seconds before the answer begins."""
    cut: int | None = None
    """Closes the connection after this many bytes of the body."""
    reset: bool = False
    """Closes with a TCP reset."""
    stall: bool = False
    """Instead of closing, falls silent until the client gives up."""
    ignore_range: bool = False
    framing: str = "length"
    """Or "chunked", or "close": nothing but the closing of the connection ends the body."""


class Server(ThreadingHTTPServer):
    """Serves a folder, with HEAD, Range and ETag."""

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = Path(folder)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.bytes_sent = 0
        self.faults = lambda request: None
        """Gives the fault, if any, that a request meets."""
        self.connections = set()
        self.changed = threading.Condition()

    def url(self, name):
        return f"{self.origin}/{name}"

    def use_tls(self, certificate, key):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.origin = self.origin.replace("http", "https")

    def script(self, *faults):
        """The next requests for shards meet these faults, one each."""
        left = deque(faults)
        self.faults = lambda request: left.popleft() if left and is_shard(request) else None
        return left

    def forget(self):
        self.requests.clear()
        self.bytes_sent = 0

    def wait_until(self, condition):
        with self.changed:
            assert self.changed.wait_for(condition, timeout=30)

    def answer(self, request):
        """Status, headers and body."""
        return file_answer(self.folder / request.path.lstrip("/"), request)

    def handle_error(self, request, client_address):
        with suppress(ConnectionError):
            raise


def is_shard(request):
    return re.search(r"\.(tar(\.(gz|xz|bz2|zst|lz4))?|tgz|zip)$", request.path) is not None


def etag_of(path):
    status = path.stat()
    return hashlib.sha256(f"{path} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()


def file_answer(path, request):
    if not path.is_file():
        return 404, {}, b""
    size, headers = path.stat().st_size, {"ETag": f'"{etag_of(path)}"', "Accept-Ranges": "bytes"}
    start, stop = 0, size
    if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", request.range or ""):
        start, stop = int(asked[1]), min(size, int(asked[2] or size) + 1)
        if start >= size:
            return 416, {"Content-Range": f"bytes */{size}"}, b""
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    with path.open("rb") as file:
        file.seek(start)
        return 206 if asked else 200, headers, file.read(stop - start)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            with self.server.changed:
                self.server.connections.discard(self.connection)
                self.server.changed.notify_all()

    def do_GET(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        byte_range = self.headers["x-ms-range"] or self.headers["Range"]
        request = Request(self.command, unquote(path), byte_range, self.headers, query)
        with server.changed:
            server.requests.append(request)
            fault = server.faults(request) or Fault()
            server.changed.notify_all()
        time.sleep(fault.delay)
        if fault.status == 0:
            return self._break_off(fault)
        if fault.ignore_range:
            request = request._replace(range=None)
        scripted = fault.status, {}, fault.body
        status, headers, body = scripted if fault.status else server.answer(request)
        headers = {"Content-Length": len(body), **headers, **fault.headers}
        if fault.framing != "length":
            del headers["Content-Length"]
            is_chunked = fault.framing == "chunked"
            headers |= {"Transfer-Encoding": "chunked"} if is_chunked else {"Connection": "close"}
        self.send_response_only(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        return None if self.command == "HEAD" else self._send_body(body, fault)

    do_HEAD = do_POST = do_GET

    def _send_body(self, body, fault):
        sent, is_chunked = memoryview(body)[: fault.cut], fault.framing == "chunked"
        for start in range(0, len(sent), PIECE):
            piece = sent[start : start + PIECE]
            with self.server.changed:
                self.server.bytes_sent += len(piece)
                self.server.changed.notify_all()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece) if is_chunked else piece)
        if len(sent) < len(body):
            self._break_off(fault)
        elif is_chunked:
            self.wfile.write(b"0\r\n\r\n")

    def _break_off(self, fault):
        self.close_connection = True
        if fault.stall:
            select.select([self.connection], [], [])
        if fault.reset:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    def log_message(self, *args):
        pass


@contextmanager
def running(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True)
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        for connection in list(server.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        server.server_close()


def serve(folder):
    return running(Server(folder))


class Cdn(Server):
    """Serves addresses that bear the present signature, which may be bound to one range."""

    generation = 0

    def __init__(self, folder):
        super().__init__(folder)
        # The Hub's client tells a CDN from the Hub by the host's name, not by the port.
        self.origin = f"http://localhost:{self.server_port}"

    @property
    def signature(self):
        return f"Signature=s3cr3t%2F{self.generation}"

    def expire(self):
        self.generation += 1

    def signed(self, name, byte_range):
        bound = f"&Range={quote(byte_range)}" if byte_range else ""
        return f"{self.url(quote(name))}?{self.signature}{bound}"

    def answer(self, request):
        signature, _, bound = request.query.partition("&Range=")
        if signature != self.signature:
            return 403, {}, b""
        if bound and unquote(bound) != request.range:
            return 403, {}, b"Auth failed: invalid range"
        status, headers, body = super().answer(request)
        if "ETag" in headers:  # The CDN knows a file by another id than the Hub does.
            headers["ETag"] = f'"{hashlib.sha256(headers["ETag"].encode()).hexdigest()}"'
        return status, headers, body


class Hub(Server):
    """Serves `folder/ORG/REPO` as the dataset ORG/REPO, and redirects to `cdn` for shards."""

    def __init__(self, folder, cdn):
        super().__init__(folder)
        self.cdn = cdn
        self.token = None
        """If set, every repository is private to it."""

    def url(self, name):
        return f"hf://datasets/{name}"

    def resolves(self):
        return list(filter(is_shard, self.requests))

    def answer(self, request):
        route = r"(?:/api)?/buckets/([^/]+/[^/]+)(?:/(tree|resolve)/?(.*))?"
        if match := re.fullmatch(route, request.path):
            return self._bucket_answer(request, *match.groups())
        route = r"(/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/[^/]+/?(.*))?"
        if not (match := re.fullmatch(route, request.path)):
            return 404, {}, b""
        _, repo, verb, name = match.groups()
        root = self.folder / repo
        is_allowed = not self.token or request.headers["Authorization"] == f"Bearer {self.token}"
        if not (is_allowed and root.is_dir()):
            return 404 if is_allowed else 401, {"X-Error-Code": "RepoNotFound"}, b""
        tags = [etag_of(path) for path in sorted(root.rglob("*")) if path.is_file()]
        commit = hashlib.sha1("".join(tags).encode()).hexdigest()
        path, headers = root / (name or ""), {"X-Repo-Commit": commit}
        if verb in (None, "revision"):
            return 200, {}, json.dumps({"id": repo, "sha": commit}).encode()
        if not (path.is_dir() if verb == "tree" else path.is_file()):
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        if verb == "tree":
            is_recursive = parse_qs(request.query.lower()).get("recursive") == ["true"]
            paths = sorted(path.glob("**/*" if is_recursive else "*"))
            return 200, {}, json.dumps([_entry(path, root) for path in paths]).encode()
        if not is_shard(request):
            status, more, body = file_answer(path, request)
            return status, headers | more, body
        headers |= {"X-Linked-Size": path.stat().st_size, "X-Linked-Etag": f'"{etag_of(path)}"'}
        if "xet-fileinfo" in request.headers.get("Accept", ""):
            return 200, headers, b"{}"
        return 302, headers | {"Location": self.cdn.signed(f"{repo}/{name}", request.range)}, b""

    def _bucket_answer(self, request, bucket, verb, name):
        root = self.folder / bucket
        if verb is None:
            facts = {"id": bucket, "private": False, "createdAt": "2026-01-01T00:00:00.000Z"}
            return 200, {}, json.dumps(facts | {"size": 0, "totalFiles": 0}).encode()
        if verb == "tree":
            files = [path for path in sorted(root.rglob("*")) if path.is_file()]
            entries = [_entry(path, root) | {"xetHash": etag_of(path)} for path in files]
            return 200, {}, json.dumps([e for e in entries if e["path"].startswith(name)]).encode()
        if not (path := root / name).is_file():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        headers = {"X-Linked-Size": path.stat().st_size, "X-Linked-Etag": f'"{etag_of(path)}"'}
        return 302, headers | {"Location": self.cdn.signed(f"{bucket}/{name}", request.range)}, b""


def _entry(path, root):
    return {
        "type": "file" if path.is_file() else "directory",
        "path": path.relative_to(root).as_posix(),
        "size": path.stat().st_size,
        "oid": etag_of(path)[:40],
    }


@contextmanager
def serve_hub(folder, tls=None):
    """Points this process at the stand-in. A subprocess needs `HF_ENDPOINT=hub.origin`."""
    import datasets
    import huggingface_hub
    from huggingface_hub import constants

    hub = Hub(folder, cdn := Cdn(folder))
    if tls:
        hub.use_tls(*tls)
        cdn.use_tls(*tls)
    with running(cdn), running(hub):
        template = hub.origin + "/{repo_id}/resolve/{revision}/{filename}"
        with (
            mock.patch.multiple(
                constants,
                ENDPOINT=hub.origin,
                HUGGINGFACE_CO_URL_TEMPLATE=template,
                HF_HUB_CACHE=str(hub.folder / ".hub-cache"),
            ),
            mock.patch.multiple(
                datasets.config,
                HF_ENDPOINT=hub.origin,
                HUB_DATASETS_URL=hub.origin + "/datasets/{repo_id}/resolve/{revision}/{path}",
            ),
            mock.patch.object(huggingface_hub.hf_api.api, "endpoint", hub.origin),
        ):
            yield hub
    huggingface_hub.HfFileSystem.clear_instance_cache()
    assert not any("Authorization" in request.headers for request in cdn.requests)


class Proxy(Server):
    """Passes plain HTTP requests on to other servers of ours."""

    def __init__(self, *servers):
        super().__init__(".")
        self._servers = {server.server_port: server for server in servers}

    def answer(self, request):
        target = urlsplit(request.path)
        return self._servers[target.port].answer(request._replace(path=target.path))


class S3(Server):
    """Relays to moto's server, so that S3 meets the same faults. `upload` fills the bucket."""

    def __init__(self, folder, moto_port):
        super().__init__(folder)
        self._moto_port, self.bucket = moto_port, f"bucket-{self.server_port}"
        self.storage_options = {"endpoint_url": self.origin, "key": "testing", "secret": "s3cr3t"}
        self._ask_moto("PUT", f"/{self.bucket}")

    def url(self, name):
        return f"s3://{self.bucket}/{name}"

    def upload(self):
        for path in filter(Path.is_file, self.folder.rglob("*")):
            key = quote(path.relative_to(self.folder).as_posix())
            # moto lets nobody overwrite an anonymous client's private object.
            headers = {"Content-Type": "application/octet-stream", "x-amz-acl": "public-read-write"}
            status, *_ = self._ask_moto("PUT", f"/{self.bucket}/{key}", headers, path.read_bytes())
            assert status == 200

    def answer(self, request):
        headers = {name: value for name, value in request.headers.items() if name != "Range"}
        headers |= {"Range": request.range} if request.range else {}
        return self._ask_moto(request.method, f"{quote(request.path)}?{request.query}", headers)

    def _ask_moto(self, method, target, headers=None, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self._moto_port)) as connection:
            connection.request(method, target, body, headers or {})
            response = connection.getresponse()
            kept = {name: value for name, value in response.getheaders() if name != "Connection"}
            return response.status, kept, response.read()


@contextmanager
def serve_s3(folder):
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        with running(S3(folder, moto.get_host_and_port()[1])) as s3:
            s3.upload()
            yield s3
    finally:
        moto.stop()


def _listed(folder, prefix, delimiter):
    """The objects whose names start with `prefix`, and the prefixes that stand for deeper ones."""
    names = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
    rests = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    deeper = {rest for rest in rests if delimiter and delimiter in rest}
    prefixes = {prefix + rest.partition(delimiter)[0] + delimiter for rest in deeper}
    return [prefix + rest for rest in rests if rest not in deeper], sorted(prefixes)


class Gcs(Server):
    """Serves a folder as a bucket, by the JSON API of Google Cloud Storage."""

    metageneration = 1
    """Rises when the metadata of the objects is edited, which changes their ETags."""

    @property
    def storage_options(self):
        return {"endpoint_url": self.origin, "token": "anon"}

    def url(self, name):
        return f"gs://bucket/{name}"

    def answer(self, request):
        query = {name: value for name, (value,) in parse_qs(request.query).items()}
        match = re.fullmatch(r"(?:/download)?/storage/v1/b/bucket/o/?(.*)", request.path)
        if match and not match[1]:
            names, prefixes = _listed(self.folder, query.get("prefix", ""), query.get("delimiter"))
            listing = {"items": list(map(self._resource, names)), "prefixes": prefixes}
            return 200, {}, json.dumps(listing | {"kind": "storage#objects"}).encode()
        if not (match and (self.folder / match[1]).is_file()):
            return 404, {}, b'{"error": {"code": 404, "message": "No such object"}}'
        resource = self._resource(match[1])
        if query.get("alt") != "media":
            return 200, {}, json.dumps(resource).encode()
        status, headers, body = file_answer(self.folder / match[1], request)
        tags = {"ETag": resource["etag"], "X-Goog-Generation": resource["generation"]}
        return status, headers if status == 416 else headers | tags, body

    def _resource(self, name):
        status = (self.folder / name).stat()
        etag = base64.b64encode(struct.pack(">qb", status.st_mtime_ns, self.metageneration))
        return {
            "bucket": "bucket",
            "name": name,
            "size": str(status.st_size),
            "generation": str(status.st_mtime_ns // 1000),
            "etag": etag.decode(),
        }


class Azure(Server):
    """Serves a folder as a container of Azure's Blob Storage, to requests signed with its key."""

    KEY = b"s3cr3t"
    SIGNED_HEADERS = (
        *("Content-Encoding", "Content-Language", "Content-Length", "Content-MD5", "Content-Type"),
        *("Date", "If-Modified-Since", "If-Match", "If-None-Match", "If-Unmodified-Since", "Range"),
    )

    @property
    def storage_options(self):
        account = f"AccountName=account;AccountKey={base64.b64encode(self.KEY).decode()}"
        return {"connection_string": f"{account};BlobEndpoint={self.origin}/account"}

    def url(self, name):
        return f"az://container/{name}"

    def answer(self, request):
        query = {name: value for name, (value,) in parse_qs(request.query, True).items()}
        if request.headers["Authorization"] != f"SharedKey account:{self._signed(request, query)}":
            return 403, {"x-ms-error-code": "AuthenticationFailed"}, b""
        if query.get("comp") == "list":
            return 200, {"Content-Type": "application/xml"}, self._listing(query).encode()
        if query.get("restype") == "container":
            return 200, {}, b""
        path = self.folder / request.path.removeprefix("/account/container/")
        if not path.is_file():
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        status, headers, body = file_answer(path, request)
        facts = {"x-ms-blob-type": "BlockBlob", "Last-Modified": formatdate(0, usegmt=True)}
        return status, headers | facts, body

    def _signed(self, request, query):
        headers = {name.lower(): value for name, value in request.headers.items()}
        lines = [request.method, *(request.headers.get(name, "") for name in self.SIGNED_HEADERS)]
        lines += [f"{name}:{headers[name]}" for name in sorted(headers) if name.startswith("x-ms-")]
        lines += [f"/account{quote(request.path)}", *map(":".join, sorted(query.items()))]
        return base64.b64encode(hmac.digest(self.KEY, "\n".join(lines).encode(), "sha256")).decode()

    def _listing(self, query):
        names, prefixes = _listed(self.folder, query.get("prefix", ""), query.get("delimiter"))
        items = [f"<BlobPrefix><Name>{escape(prefix)}</Name></BlobPrefix>" for prefix in prefixes]
        for name in names:
            path = self.folder / name
            facts = f"<Etag>{etag_of(path)}</Etag><BlobType>BlockBlob</BlobType>"
            facts += f"<Content-Length>{path.stat().st_size}</Content-Length>"
            items.append(
                f"<Blob><Name>{escape(name)}</Name><Properties>{facts}</Properties></Blob>"
            )
        return (
            f'<EnumerationResults ServiceEndpoint="{self.origin}" ContainerName="container">'
            f"<Blobs>{''.join(items)}</Blobs><NextMarker/></EnumerationResults>"
        )
