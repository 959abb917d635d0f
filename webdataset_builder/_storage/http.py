"""Requests to HTTP hosts and to the Hub, through fsspec's session."""

from collections.abc import AsyncGenerator
from typing import Any
from urllib.parse import quote

import aiohttp
import huggingface_hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from .._errors import TransferError
from .access import Access, http_file_system, protocol_of
from .pump import Pump
from .transport import Reply, Request, Transient, http_reply, idle_timeout, range_header

# A signed address that is refused, or keeps failing, is given up for a fresh one this often.
FRESH_SIGNATURES = 3


class HttpTransport:
    def __init__(self, url: str, access: Access) -> None:
        self._url: Any = url
        self._signed: Any = None
        self._hub_headers: dict[str, str] | None = None
        self._options = access.options_for(protocol_of(url))
        hub = access.options_for("hf")
        endpoint = hub["endpoint"] or huggingface_hub.constants.ENDPOINT
        if url.startswith(("hf://", f"{endpoint}/")):
            self._url = _resolve_address(url, endpoint) if url.startswith("hf://") else url
            self._hub_headers = build_hf_headers(token=hub["token"])
            self._options = {"encoded": url.startswith("hf://")}

    def __call__(self, request: Request) -> Pump:
        if self._hub_headers and huggingface_hub.is_offline_mode():
            raise TransferError("the Hub is off limits in offline mode", "Unset HF_HUB_OFFLINE")
        file_system = http_file_system(self._options)
        return Pump(self._receive(file_system, request), file_system.loop, request.read_ahead)

    async def _receive(self, fs: Any, request: Request) -> AsyncGenerator[Reply | bytes, None]:
        try:
            async with await self._send(fs, request) as response:
                headers = {name.lower(): value for name, value in response.headers.items()}
                yield http_reply(response.status, headers, request)
                while response.status != 416 and (piece := await response.content.readany()):
                    yield piece
        except (aiohttp.InvalidURL, aiohttp.TooManyRedirects, aiohttp.ClientSSLError) as error:
            cause = f"the request failed with {type(error).__name__}"
            raise TransferError(cause, "Check the address and the host's certificate") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError) as error:
            raise Transient(type(error).__name__) from None

    async def _send(self, fs: Any, request: Request) -> aiohttp.ClientResponse:
        session: aiohttp.ClientSession = await fs.set_session()
        seconds = idle_timeout(request)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds)
        options = {**fs.kwargs, "timeout": timeout, "auto_decompress": False}
        options |= {"allow_redirects": True, "raise_for_status": False}
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        url = fs.encode_url(self._url)

        if request.start == request.stop:
            credentials = self._hub_headers or {}
            response = await session.head(url, headers=headers | credentials, **options)
            self._remember_signature(url, response)
            # A signed address may allow GET alone, and some hosts do not know HEAD.
            if response.status not in (400, 403, 405, 501):
                return response
            response.release()

        if byte_range := range_header(request):
            headers["Range"] = byte_range
        if self._signed and request.failures < FRESH_SIGNATURES:
            response = await session.get(self._signed, headers=headers, **options)
            if response.status not in (400, 401, 403, 404, 410):
                return response
            response.release()
        # aiohttp drops the Authorization header when a redirect leaves the origin.
        headers |= self._hub_headers or {}
        for _ in range(FRESH_SIGNATURES):
            response = await session.get(url, headers=headers, **options)
            if response.status != 403 or not response.history:
                break
            response.release()
        self._remember_signature(url, response)
        return response

    def _remember_signature(self, url: Any, response: aiohttp.ClientResponse) -> None:
        """The Hub limits the rate of resolves, but not of requests to where they lead."""
        if self._hub_headers and response.url.origin() != url.origin():
            self._signed = response.url


def _resolve_address(url: str, endpoint: str) -> str:
    uri = huggingface_hub.parse_hf_uri(url)
    if uri.is_bucket:
        return f"{endpoint}/buckets/{uri.id}/resolve/{quote(uri.path_in_repo)}"
    return huggingface_hub.hf_hub_url(
        uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision, endpoint=endpoint
    )
