"""All that it takes to reach remote files: credentials, retry settings and the shard cache."""

import os
from dataclasses import dataclass, field
from typing import Any

import fsspec
from fsspec.utils import tokenize

from .._errors import ShardError
from .cache.folder import CacheFolder

# Seconds that an unused connection stays open: enough to serve the next request of a busy reader.
KEEP_ALIVE = 1
LONGEST_SILENCE = 300
# The extra of this package that each cloud's protocols need.
CLOUDS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
CLOUDS |= dict.fromkeys(("az", "abfs", "abfss"), "azure")

# Sessions are never removed from here. A forked child shares its parent's sockets and poller, so by
# letting go of the parent's sessions it would cut the parent's connections.
_sessions: dict[tuple[int, str, str], Any] = {}


@dataclass(frozen=True)
class Patience:
    """How often to try without progress, and the longest pauses between tries, in seconds."""

    read_retries: int = 20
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
        if CLOUDS.get(protocol) == "s3":
            config = {
                # A paused download keeps its connection, so waiting for one could last forever.
                "max_pool_connections": 1 << 16,
                "connector_args": {"keepalive_timeout": KEEP_ALIVE},
                "read_timeout": longest_silence(),
                "retries": {"max_attempts": 0},  # Ours honour Retry-After.
            }
            # fsspec would let these replace the ones in its configuration, and not add to them.
            for given in (fsspec.config.conf.get("s3"), fsspec.config.conf.get("s3a"), options):
                config |= (given or {}).get("config_kwargs") or {}
            return options | {"config_kwargs": config}
        return options

    def file_system(self, url: str) -> tuple[Any, str]:
        """The file system of any URL, and the path within it."""
        protocols = [protocol_of(hop) for hop in url.split("::")]
        try:
            options = {protocol: self.options_for(protocol) for protocol in protocols}
            fs, path = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:
            if not (extra := CLOUDS.get(protocols[-1])):
                raise
            cause = f"the package that reads {protocols[-1]}:// is missing"
            remedy = f"Install the `{extra}` extra of webdataset-builder"
            raise ShardError(cause, remedy).in_shard(url) from error
        return shared_session(fs), path


def protocol_of(url: str) -> str:
    return url.partition("://")[0] if "://" in url else "file"


def shared_session(fs: Any) -> Any:
    """This process's one session with the settings of `fs`. Old fsspecs make one per thread."""
    if not fs.async_impl:
        return fs
    key = os.getpid(), type(fs).__name__, tokenize(*fs.storage_args, **fs.storage_options)
    return _sessions.setdefault(key, fs)


def longest_silence() -> float:
    """`HF_HUB_DOWNLOAD_TIMEOUT` if it is set. Its default is too short for some hosts."""
    from huggingface_hub import constants

    setting = constants.HF_HUB_DOWNLOAD_TIMEOUT
    return LONGEST_SILENCE if setting == constants.DEFAULT_DOWNLOAD_TIMEOUT else setting
