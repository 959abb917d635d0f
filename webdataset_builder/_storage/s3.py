"""Requests to S3, through s3fs's client. One request streams a whole range."""

from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import aiohttp

from .._errors import AccessError, TransferError
from .access import Access
from .answers import http_failure, http_reply
from .pump import LoopPump
from .transport import Reply, Request, Transient

PIECE = 1 << 18


class S3Transport:
    def __init__(self, url: str, access: Access) -> None:
        self._url, self._access = url, access

    def __call__(self, request: Request) -> LoopPump:
        fs, path = self._access.file_system(self._url)
        # Building the client takes a while, which must not count as the host's silence. If it
        # fails, it fails again in `_receive`, which knows the remedies.
        with suppress(Exception):
            fs.connect()
        return LoopPump(request, _receive(fs, path, request), fs.loop)


async def _receive(fs: Any, path: str, request: Request) -> AsyncGenerator[Reply | bytes, None]:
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
            yield _reply(answer, request)
            while piece := await answer["Body"].read(PIECE):
                yield piece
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
