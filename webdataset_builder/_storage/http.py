"""Requests to web servers, through fsspec's session, so that `storage_options` mean the same."""

import base64
import netrc
import os
import ssl
import urllib.request
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import cache
from typing import Any

import aiohttp
import fsspec

from .._errors import TransferError
from .access import Access, kept, protocol_of
from .answers import failure_of, http_reply
from .pump import LoopPump
from .transport import KEEP_ALIVE, Reply, Request, Transient

# A redirect may lead to a signed address that has just expired.
TRIES_AFTER_REDIRECT = 3


class HttpTransport:
    def __init__(self, url: str, access: Access) -> None:
        self._url, self._options = url, access.options_for(protocol_of(url))

    def __call__(self, request: Request) -> LoopPump:
        # A signature may cover the very spelling of the address, so escapes stay as they are.
        is_encoded = self._url.isascii() and " " not in self._url
        options = {"get_client": _new_session, **self._options, "encoded": is_encoded}
        fs = kept(fsspec.filesystem("http", **options))
        return LoopPump(request, self._receive(fs, request), fs.loop)

    async def _receive(self, fs: Any, request: Request) -> AsyncGenerator[Reply | bytes, None]:
        try:
            async with await self._send(fs, request) as response:
                reply = http_reply(response.status, response.headers, request)
                yield reply._replace(is_tag_steady=False)
                while response.ok and (piece := await response.content.readany()):
                    yield piece
        except (aiohttp.InvalidURL, aiohttp.TooManyRedirects) as error:
            cause = f"the request failed with {type(error).__name__}"
            raise TransferError(cause, "Check the address") from None
        except aiohttp.ClientConnectorError as error:
            raise failure_of(error) or error from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError) as error:
            raise Transient(type(error).__name__) from None

    async def _send(self, fs: Any, request: Request) -> aiohttp.ClientResponse:
        session: aiohttp.ClientSession = await fs.set_session()
        try:
            url = fs.encode_url(self._url)
            options = self._defaults(fs, url) | fs.kwargs
        except ValueError:
            raise aiohttp.InvalidURL(self._url) from None
        # The pump watches for silence, and a healthy download may take any time.
        options |= {"timeout": aiohttp.ClientTimeout(), "auto_decompress": False}
        options |= {"allow_redirects": True, "raise_for_status": False}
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

    def _defaults(self, fs: Any, url: Any) -> dict[str, Any]:
        """aiohttp's `trust_env` would start threads for these, and not heed ALL_PROXY."""
        defaults: dict[str, Any] = {"proxy": _proxy_for(url.scheme, f"{url.host}:{url.port}")}
        if not (url.user or self._options):
            defaults["headers"] = _netrc_headers(url.host or "")
        has_own_connector = "get_client" in self._options or "connector" in fs.client_kwargs
        if url.scheme == "https" and not has_own_connector:
            defaults["ssl"] = _trust(*map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR")))
        return defaults


async def _new_session(**settings: Any) -> aiohttp.ClientSession:
    if "connector" not in settings:
        # No limit: a paused download keeps its connection, so waiting for one could last forever.
        settings["connector"] = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE)
    return aiohttp.ClientSession(**{"requote_redirect_url": False, **settings})


@cache
def _trust(*environment: str | None) -> ssl.SSLContext:
    """One for each setting of the environment. aiohttp makes its own once, as it is imported."""
    return ssl.create_default_context()


def _proxy_for(scheme: str, host: str) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    # aiohttp cannot speak SOCKS.
    if not proxy or proxy.startswith("socks") or urllib.request.proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _netrc_headers(host: str) -> dict[str, str]:
    with suppress(OSError, netrc.NetrcParseError):
        if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(host):
            pair = base64.b64encode(f"{entry[0]}:{entry[2]}".encode()).decode()
            return {"Authorization": f"Basic {pair}"}
    return {}
