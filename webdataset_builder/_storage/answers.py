"""What the status and headers of an HTTP answer mean, whichever client received them."""

import re
import ssl
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

from .._errors import AccessError, MissingShardError, ShardError, TransferError
from .transport import Reply, Request, Transient

LONGEST_DEMANDED_PAUSE = 900


def http_reply(status: int, headers: Mapping[str, str], request: Request) -> Reply:
    """Reads an answer whose headers can be looked up in lower case, or raises its failure."""
    stated = re.fullmatch(r"bytes[ =](?:(\d+)-\d+|\*)/(\d+|\*)", headers.get("content-range", ""))
    size = int(stated[2]) if stated and stated[2] != "*" else None
    if status == 416:
        return Reply(request.start, request.start if size is None else size, None)
    if status == 200:
        length = headers.get("content-length", "")
        start, size = 0, int(length) if length.isdecimal() else None
    elif status == 206 and stated and stated[1]:
        start = int(stated[1])
    else:
        raise http_failure(status, headers)
    return Reply(
        start,
        size,
        headers.get("etag", "").removeprefix("W/") or headers.get("last-modified"),
        is_framed="content-length" in headers or "chunked" in headers.get("transfer-encoding", ""),
        is_encoded=headers.get("content-encoding", "").lower() in ("gzip", "x-gzip"),
    )


def http_failure(status: int, headers: Mapping[str, str], said: str = "") -> ShardError | Transient:
    """`said` is the host's own explanation, which the Hub gives in a header."""
    reason = f"the host answered HTTP {status}"
    if said := said or headers.get("x-error-message", ""):
        reason += f" ({said!r})"
    if status in (408, 425, 429) or (status >= 500 and status != 501):
        return Transient(reason, status, _demanded_pause(status, headers))
    if headers.get("x-error-code") == "GatedRepo":
        remedy = "Ask for access on the dataset's page, and use a token of that account"
        return AccessError(f"{reason}: the repository is gated", remedy)
    if status in (401, 403):
        remedy = "Pass `token` (or run `hf auth login`) for the Hub, `storage_options` elsewhere"
        return AccessError(f"{reason}: access is denied", remedy)
    if status == 402:
        return TransferError(reason, "Check the plan and the allowances of your account")
    if status in (404, 410):
        return MissingShardError(f"{reason}: there is no such file", "Check the address")
    return TransferError(reason, "Check the address and `storage_options`")


def failure_of(error: BaseException | None) -> ShardError | Transient | None:
    """Reads the error of another library. None unless it is an HTTP status or a lost connection."""
    import aiohttp
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    if error is None:
        return None
    response = getattr(error, "response", error)
    # The names in httpx and requests, in aiohttp, and in gcsfs.
    for name in ("status_code", "status", "code"):
        if isinstance(status := getattr(response, name, None), int) and 400 <= status < 600:
            return http_failure(status, getattr(response, "headers", None) or {})
    if _is_untrusted(error):
        remedy = "Check the address, or name the certificate's authority in SSL_CERT_FILE"
        return TransferError("the host's certificate is not trusted", remedy)
    lost = aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, ConnectionError, TimeoutError
    if isinstance(error, (httpx.TransportError, *lost)):
        return Transient(type(error).__name__)
    # fsspec turns any failure to look a file up into a FileNotFoundError.
    return failure_of(error.__cause__)


def _is_untrusted(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _demanded_pause(status: int, headers: Mapping[str, str]) -> float | None:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    pauses = []
    retry_after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        pauses.append(float(retry_after))
    elif date := parsedate_tz(retry_after):
        pauses.append(mktime_tz(date) - time.time())
    if status == 429 and (quota := parse_ratelimit_headers(headers)):
        # The Hub states its quota in every answer. Only one that is used up is worth waiting out.
        pauses.append(1 + (0 if quota.remaining else quota.reset_in_seconds))
    return min(max(pauses), LONGEST_DEMANDED_PAUSE) if pauses else None
