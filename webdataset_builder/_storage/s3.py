"""Requests to S3, through s3fs's client. One request streams a whole range."""

from collections.abc import AsyncGenerator
from typing import Any

import aiohttp

from .._errors import AccessError, TransferError
from .access import Access
from .pump import Pump, body_of
from .transport import Reply, Request, Transient, http_reply, range_header


class S3Transport:
    def __init__(self, url: str, access: Access) -> None:
        self._url, self._access = url, access

    def __call__(self, request: Request) -> Pump:
        fs, path = self._access.file_system(self._url)
        return Pump(_receive(fs, path, request), fs.loop, request.read_ahead)


async def _receive(fs: Any, path: str, request: Request) -> AsyncGenerator[Reply | bytes, None]:
    from botocore import exceptions

    bucket, key, version = fs.split_path(path)
    arguments = {"Bucket": bucket, "Key": key, "VersionId": version, **fs.req_kw}
    arguments["Range"] = range_header(request)
    try:
        await fs.set_session()
        client = await fs.get_s3(bucket)
        answer = await client.get_object(**{name: v for name, v in arguments.items() if v})
        try:
            yield _reply(answer, request)
            async for piece in body_of(answer["Body"].raw_stream.content):
                yield piece
        finally:
            answer["Body"].close()
    except exceptions.ClientError as error:
        yield _reply(error.response, request)
    except exceptions.NoCredentialsError:
        remedy = "Pass them, or {'anon': True}, in `storage_options`"
        raise AccessError("no AWS credentials were found", remedy) from None
    except (exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
        raise TransferError(str(error), "Check the address and `storage_options`") from None
    except (exceptions.BotoCoreError, aiohttp.ClientError, TimeoutError) as error:
        raise Transient(type(error).__name__) from None


def _reply(answer: dict[str, Any], request: Request) -> Reply:
    metadata = answer["ResponseMetadata"]
    return http_reply(metadata["HTTPStatusCode"], metadata["HTTPHeaders"], request)
