"""All that it takes to reach remote files: credentials, retry settings and the shard cache."""

import os
from dataclasses import dataclass, field
from typing import Any

import fsspec
from fsspec.utils import tokenize

from .._errors import ShardError
from .cache_folder import CacheFolder
from .retries import Patience
from .transport import KEEP_ALIVE, longest_silence

# Sessions are never removed from here. A forked child shares its parent's sockets and poller, so by
# letting go of the parent's sessions it would cut the parent's connections.
_sessions: dict[tuple[int, str, str], Any] = {}


@dataclass(frozen=True, eq=False)
class Access:
    token: str | bool | None = field(default=None, repr=False)
    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
    hub_endpoint: str | None = None
    patience: Patience = field(default_factory=Patience)
    shard_cache: CacheFolder | None = None

    @property
    def endpoint(self) -> str:
        """The Hub's address."""
        from huggingface_hub import constants

        return str(self.options_for("hf")["endpoint"] or constants.ENDPOINT)

    def options_for(self, protocol: str) -> dict[str, Any]:
        """`storage_options` are nested under their protocol, or flat: `datasets` takes both."""
        known = fsspec.available_protocols()
        flat = {name: value for name, value in self.storage_options.items() if name not in known}
        options: dict[str, Any] = self.storage_options.get(protocol, flat)
        if protocol == "hf":
            return {"endpoint": self.hub_endpoint, "token": self.token, **options}
        if protocol in ("s3", "s3a"):
            config = {
                # A paused download keeps its connection, so waiting for one could last forever.
                "max_pool_connections": 1 << 16,
                "connector_args": {"keepalive_timeout": KEEP_ALIVE},
                "read_timeout": longest_silence(),
                "retries": {"max_attempts": 0},  # Ours honour Retry-After.
            }
            return options | {"config_kwargs": config | (options.get("config_kwargs") or {})}
        return options

    def file_system(self, url: str) -> tuple[Any, str]:
        """The file system of any URL, and the path within it."""
        protocols = [protocol_of(hop) for hop in url.split("::")]
        try:
            options = {protocol: self.options_for(protocol) for protocol in protocols}
            fs, path = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:
            if "s3" not in protocols:
                raise
            remedy = "Install the `s3` extra of webdataset-builder"
            raise ShardError("s3:// needs s3fs", remedy).in_shard(url) from error
        return kept(fs), path


def protocol_of(url: str) -> str:
    return url.partition("://")[0] if "://" in url else "file"


def kept(fs: Any) -> Any:
    """This process's one session with the settings of `fs`. fsspec would make one per thread."""
    if not fs.async_impl:
        return fs
    key = os.getpid(), type(fs).__name__, tokenize(*fs.storage_args, **fs.storage_options)
    return _sessions.setdefault(key, fs)
