"""A reader and its shards, for the front ends that run without `datasets`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .._options import Options
from .._shards.shard import Shard
from .._shards.sidecars import find_sidecars
from .._storage.access import Access
from .._storage.patterns import find_shards
from .reader import Reader


def open_shards(
    patterns: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    options: Options,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> tuple[Reader, list[Shard]]:
    options.validate()
    access = Access(token, storage_options or {})
    reader = Reader.of(options, access, str(_datasets_cache()))
    urls = find_shards([patterns] if isinstance(patterns, str | os.PathLike) else patterns, access)
    if not urls:
        raise ValueError("Name at least one shard")
    return reader, find_sidecars(reader.storage, urls, options.index_files)


def _datasets_cache() -> Path:
    """Where `datasets` keeps its cache, so that all front ends share the indexes kept there."""
    home = os.getenv("HF_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.getenv("HF_DATASETS_CACHE") or Path(home, "datasets")).expanduser()
