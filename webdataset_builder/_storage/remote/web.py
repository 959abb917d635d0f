"""Requests through fsspec's clients, so that `storage_options` mean what they mean there."""

import asyncio
import os
import ssl
import zlib
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any, Self
from zipfile import BadZipFile

import aiohttp
import fsspec

from ..._errors import (
    AccessError,
    DamagedShardError,
    MissingShardError,
    ShardError,
    TransferError,
    public_url,
)
from ..access import CLOUDS, KEEP_ALIVE, Access, protocol_of, shared_session
from ..compression import GZIP_MAGIC, decompress
from ..source import PIECE
from .transport import (
    LoopPump,
    Reply,
    Request,
    Response,
    Transient,
    Transport,
    failure_of,
    http_failure,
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


# S3, Google Cloud Storage and Azure. Their file systems read in blocks, and do not say which
# version a block is of. So only their clients and credentials are used: one request streams one
# range, and its answer bears the tag.

Items = AsyncGenerator[Reply | bytes, None]

LOG_IN = "Log in again, or pass credentials in `storage_options`"
# Each file system has errors of its own for a lost connection, so all are retried but these.
_LASTING = ValueError, TypeError, LookupError, ImportError, NotImplementedError, BadZipFile


class CloudTransport:
    def __init__(self, url: str, access: Access) -> None:
        self._url, self._access = url, access
        self._receive = {"s3": _s3, "gcs": _gcs, "azure": _azure}[CLOUDS[protocol_of(url)]]

    def __call__(self, request: Request) -> LoopPump:
        fs, path = self._access.file_system(self._url)
        # Building S3's client takes a while, which must not count as the host's silence. If it
        # fails, it fails again in `_s3`, which knows the remedies.
        if self._receive is _s3:
            with suppress(Exception):
                fs.connect()
        return LoopPump(request, self._receive(fs, path, request), fs.loop)


async def _s3(fs: Any, path: str, request: Request) -> Items:
    from botocore import exceptions

    bucket, key, version = fs.split_path(path)
    arguments = {**fs.s3_additional_kwargs, **fs.req_kw, "Bucket": bucket, "Key": key}
    arguments |= {"VersionId": version, "Range": request.range_header}
    try:
        await fs.set_session()
        client = await fs.get_s3(bucket)
        # `s3_additional_kwargs` also hold arguments that only a write takes.
        taken = client.meta.service_model.operation_model("GetObject").input_shape.members
        answer = await client.get_object(**{n: v for n, v in arguments.items() if v and n in taken})
        async with answer["Body"]:
            yield _s3_reply(answer, request)
            while piece := await answer["Body"].read(PIECE):
                yield piece
    except exceptions.ClientError as error:
        yield _s3_reply(error.response, request)
    except exceptions.NoCredentialsError:
        remedy = "Pass them, or {'anon': True}, in `storage_options`"
        raise AccessError("no AWS credentials were found", remedy) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError, *AIOHTTP_ERRORS) as error:
        raise failure_of(error) or Transient(type(error).__name__) from None
    except exceptions.IncompleteReadError:
        raise Transient("the connection closed early") from None
    except (exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
        raise TransferError(str(error), "Check the address and `storage_options`") from None
    except exceptions.BotoCoreError as error:
        raise AccessError(f"the AWS client failed: {error}".rstrip("."), LOG_IN) from None


def _s3_reply(answer: dict[str, Any], request: Request) -> Reply:
    metadata, code = answer["ResponseMetadata"], answer.get("Error", {}).get("Code", "")
    status, headers = metadata["HTTPStatusCode"], metadata["HTTPHeaders"]
    # S3 answers both of these with HTTP 400.
    if code == "RequestTimeout":
        raise Transient(f"the host answered {code}", status)
    if code in ("ExpiredToken", "TokenRefreshRequired"):
        remedy = "Renew them, or use a profile or role, whose credentials renew themselves"
        raise AccessError(f"the host answered {code}: the AWS credentials have expired", remedy)
    if code and status != 416:
        raise http_failure(status, headers, code)
    return http_reply(status, headers, request)


async def _gcs(fs: Any, path: str, request: Request) -> Items:
    headers = {"Accept-Encoding": "identity"}
    if request.range_header:
        headers["Range"] = request.range_header
    payer = fs.project if fs.requester_pays is True else fs.requester_pays
    try:
        await asyncio.to_thread(fs.credentials.apply, headers)  # It may renew the token.
    except Exception as error:
        failure = failure_of(error)
        raise failure or AccessError(f"Google's client failed: {error}", LOG_IN) from None
    session, params = await fs._set_session(), {"userProject": payer} if payer else None
    try:
        async with session.get(fs.url(path), params=params, headers=headers, **RAW_BODY) as answer:
            reply = http_reply(answer.status, answer.headers, request)
            # The ETag also changes with the object's metadata, and the generation does not.
            tag = answer.headers.get("x-goog-generation", reply.tag)
            yield reply._replace(tag=tag, alias=reply.tag)
            while answer.ok and (piece := await answer.content.readany()):
                yield piece
    except AIOHTTP_ERRORS as error:
        raise aiohttp_failure(error) from None


async def _azure(fs: Any, path: str, request: Request) -> Items:
    from azure.core import exceptions

    try:
        async with await _azure_answer(fs, path, request) as answer:
            yield http_reply(answer.status, answer.headers, request)
            while answer.ok and (piece := await answer.content.readany()):
                yield piece
    except AIOHTTP_ERRORS as error:
        raise aiohttp_failure(error) from None
    except (exceptions.ServiceRequestError, exceptions.ServiceResponseError) as error:
        raise failure_of(error) or Transient(type(error).__name__) from None
    except exceptions.AzureError as error:
        cause = f"Azure's client failed with {type(error).__name__}"
        raise failure_of(error) or AccessError(cause, LOG_IN) from None


async def _azure_answer(fs: Any, path: str, request: Request) -> aiohttp.ClientResponse:
    """Azure's client would gather 32 MB before it gave a byte, so its hooks take the body over."""

    class Answered(Exception):
        pass

    def set_range(outgoing: Any) -> None:
        outgoing.http_request.headers.pop("x-ms-range", None)
        if request.range_header:
            outgoing.http_request.headers["x-ms-range"] = request.range_header

    def take_over(incoming: Any) -> None:
        if incoming.http_response.status_code in (200, 206, 416):
            raise Answered(incoming.http_response.internal_response)

    container, name, version = fs.split_path(path)
    blob = fs.service_client.get_blob_client(container, name)
    hooks = {"raw_request_hook": set_range, "raw_response_hook": take_over}
    try:
        await blob.download_blob(version_id=version, retry_total=0, **hooks)
    except Answered as answered:
        answer: aiohttp.ClientResponse = answered.args[0]
        return answer
    raise TransferError("Azure's client did not call its hooks", "Upgrade azure-storage-blob")


class FileSystemTransport:
    """It reads on its caller's thread, and the file need not be seekable."""

    def __init__(self, url: str, access: Access) -> None:
        self._url, self._access = url, access

    def __call__(self, request: Request) -> Generator[Reply | bytes, None, None]:
        try:
            fs, path = self._access.file_system(self._url)
            fs.invalidate_cache(path)  # An earlier listing would give the tag of its time.
            info = fs.info(path)
            tags = [info[name] for name in ("ETag", "etag", "mtime") if name in info]
            with fs.open(path, "rb") as file:
                start = 0
                with suppress(ValueError, NotImplementedError):
                    if request.start and file.seekable():
                        file.seek(request.start)
                        start = request.start
                yield Reply(start, info.get("size") or None, str(tags[0]) if tags else None)
                while piece := file.read(4 * PIECE):
                    yield piece
        except Exception as error:
            raise _failure(error) from None


def _failure(error: Exception) -> Exception:
    # zipfile reports a failed read of the archive's end as a bad archive.
    if failure := failure_of(error.__context__ if isinstance(error, BadZipFile) else error):
        return failure
    if isinstance(error, FileNotFoundError):
        return MissingShardError("there is no such file", "Check the address")
    if isinstance(error, PermissionError):
        return AccessError("access is denied", "Check `storage_options`")
    return error if isinstance(error, _LASTING) else Transient(type(error).__name__)
