"""Credentials and retry settings, and the fsspec file systems that they open."""

import os
from dataclasses import dataclass, field
from typing import Any

import fsspec
from fsspec.utils import tokenize

from .._errors import ShardError


@dataclass(frozen=True)
class Patience:
    """How often to try without progress, and the longest pauses between tries, in seconds."""

    read_tries: int = 20
    read_pause: float = 5
    open_tries: int = 20
    open_pause: float = 5
    unavailable_pause: float = 20
    rate_limit_pause: float = 60


@dataclass(frozen=True, eq=False)
class Access:
    token: str | bool | None = field(default=None, repr=False)
    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
    hub_endpoint: str | None = None
    patience: Patience = Patience()

    def options_for(self, protocol: str) -> dict[str, Any]:
        """`storage_options` are nested under their protocol, or flat: `datasets` takes both."""
        known = fsspec.available_protocols()
        flat = {name: value for name, value in self.storage_options.items() if name not in known}
        options: dict[str, Any] = self.storage_options.get(protocol, flat)
        if protocol == "hf":
            return {"endpoint": self.hub_endpoint, "token": self.token, **options}
        return options

    def file_system(self, url: str) -> tuple[Any, str]:
        """The file system of any URL, and the path within it."""
        protocols = [protocol_of(hop) for hop in url.split("::")]
        try:
            return fsspec.core.url_to_fs(url, **{p: self.options_for(p) for p in protocols})  # type: ignore[no-any-return]
        except ImportError as error:
            if "s3" not in protocols:
                raise
            remedy = "Install the `s3` extra of webdataset-builder"
            raise ShardError("s3:// needs s3fs", remedy, shard=url) from error


def protocol_of(url: str) -> str:
    return url.partition("://")[0] if "://" in url else "file"


# Never emptied: a forked child that let go of its parent's sessions would close their sockets.
_http_file_systems: dict[tuple[int, str], Any] = {}


def http_file_system(options: dict[str, Any]) -> Any:
    key = os.getpid(), tokenize(options)
    if key not in _http_file_systems:
        client = {"trust_env": True, **options.get("client_kwargs", {})}
        created = fsspec.filesystem("http", **{**options, "client_kwargs": client})
        _http_file_systems.setdefault(key, created)
    return _http_file_systems[key]
