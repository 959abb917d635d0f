"""Requests to S3, Google Cloud Storage and Azure, and to any other file system of fsspec's.

The clouds' file systems read in blocks, with no word of which version a block is of. So only their
clients and credentials are used: one request streams one range, and its answer bears the tag.
"""

import asyncio
from collections.abc import AsyncGenerator, Generator
from contextlib import suppress
from typing import Any
from zipfile import BadZipFile

import aiohttp

from ..._errors import AccessError, MissingShardError, TransferError
from ..access import CLOUDS, Access, protocol_of
from ..source import PIECE
from .transport import LoopPump, Reply, Request, Transient, failure_of, http_failure, http_reply
from .web import AIOHTTP_ERRORS, RAW_BODY, aiohttp_failure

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
