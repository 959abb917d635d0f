"""Requests to HTTP hosts and to the Hub, through fsspec's session."""

import base64
import netrc
import os
import urllib.request
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import aiohttp
import fsspec
import huggingface_hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from yarl import URL

from .._errors import TransferError
from .access import Access, kept, protocol_of
from .pump import Pump, body_of
from .transport import KEEP_ALIVE, Reply, Request, Transient, http_reply, idle_timeout, range_header

# A signed address that is refused, or keeps failing, is given up for a fresh one this often.
FRESH_SIGNATURES = 3
_INCURABLE = aiohttp.InvalidURL, aiohttp.TooManyRedirects, aiohttp.ClientConnectorCertificateError


class HttpTransport:
    def __init__(self, url: str, access: Access) -> None:
        hub = access.options_for("hf")
        endpoint = hub["endpoint"] or huggingface_hub.constants.ENDPOINT
        self._url = _resolve_address(url, endpoint) if url.startswith("hf://") else url
        self._signed: URL | None = None
        self._is_hub = self._url.startswith(f"{endpoint}/")
        self._options = {} if self._is_hub else access.options_for(protocol_of(url))
        self._hub_headers = build_hf_headers(token=hub["token"]) if self._is_hub else {}

    def __call__(self, request: Request) -> Pump:
        if self._is_hub and huggingface_hub.is_offline_mode():
            raise TransferError("the Hub is off limits in offline mode", "Unset HF_HUB_OFFLINE")
        fs = kept(fsspec.filesystem("http", **{"get_client": _new_session, **self._options}))
        return Pump(self._receive(fs, request), fs.loop, request.read_ahead)

    async def _receive(self, fs: Any, request: Request) -> AsyncGenerator[Reply | bytes, None]:
        try:
            async with await self._send(fs, request) as response:
                headers = {name.lower(): value for name, value in response.headers.items()}
                yield http_reply(response.status, headers, request)
                if response.status != 416:
                    async for piece in body_of(response.content):
                        yield piece
        except _INCURABLE as error:
            cause = f"the request failed with {type(error).__name__}"
            raise TransferError(cause, "Check the address and the host's certificate") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError) as error:
            raise Transient(type(error).__name__) from None

    async def _send(self, fs: Any, request: Request) -> aiohttp.ClientResponse:
        session: aiohttp.ClientSession = await fs.set_session()
        url, seconds = _exact_url(self._url), idle_timeout(request.failures)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds)
        options = {"proxy": _proxy_for(url), **fs.kwargs, "timeout": timeout}
        options |= {"auto_decompress": False, "allow_redirects": True, "raise_for_status": False}
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        # aiohttp drops the Authorization header when a redirect leaves the origin.
        credentials = self._hub_headers
        if not (self._is_hub or url.user or self._options):
            credentials = _netrc_headers(url)

        if request.start == request.stop:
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
        for _ in range(FRESH_SIGNATURES):
            response = await session.get(url, headers=headers | credentials, **options)
            if response.status != 403 or not response.history:
                break
            response.release()
        self._remember_signature(url, response)
        return response

    def _remember_signature(self, url: URL, response: aiohttp.ClientResponse) -> None:
        """The Hub limits the rate of resolves, but not of requests to where they lead."""
        if self._is_hub and response.url.origin() != url.origin():
            self._signed = response.url


async def _new_session(**settings: Any) -> aiohttp.ClientSession:
    if "connector" not in settings:
        # No limit: a paused download keeps its connection, so waiting for one could last forever.
        settings["connector"] = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE)
    return aiohttp.ClientSession(**{"requote_redirect_url": False, **settings})


def _exact_url(url: str) -> URL:
    """A signature may cover the very spelling of the address, so escapes stay as they are."""
    try:
        parsed = URL(url)
    except ValueError:
        raise aiohttp.InvalidURL(url) from None
    if not url.isascii() or " " in url:
        return parsed
    return URL(url, encoded=True)


# aiohttp's `trust_env` would start threads for these two, and refuse a token beside a .netrc.


def _proxy_for(url: URL) -> str | None:
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _netrc_headers(url: URL) -> dict[str, str]:
    with suppress(OSError, netrc.NetrcParseError):
        if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(url.host or ""):
            pair = base64.b64encode(f"{entry[0]}:{entry[2]}".encode()).decode()
            return {"Authorization": f"Basic {pair}"}
    return {}


def _resolve_address(url: str, endpoint: str) -> str:
    uri = huggingface_hub.parse_hf_uri(url)
    if uri.is_bucket:
        return f"{endpoint}/buckets/{uri.id}/resolve/{quote(uri.path_in_repo)}"
    return huggingface_hub.hf_hub_url(
        uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision, endpoint=endpoint
    )
