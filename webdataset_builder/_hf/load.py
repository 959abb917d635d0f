"""`load`: the builder without registration, for brace patterns and long lists of URLs."""

import os
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import datasets

from .._storage.access import protocol_of
from .._storage.patterns import expand_braces, is_literal
from .._storage.storage import Storage
from .._threads import PARALLEL_REQUESTS, ordered_map
from . import host
from .config import access_with
from .registry import registered


def load(data_files: Any, **kwargs: Any) -> Any:
    """`datasets.load_dataset("webdataset", data_files=data_files, **kwargs)` on our builder.

    Brace patterns such as `train-{000..146}.tar` are expanded, and URLs are checked in parallel.
    """
    if not data_files:
        raise ValueError(f"data_files must name at least one shard, not {data_files!r}")
    if isinstance(data_files, os.PathLike):
        data_files = [data_files]
    elif isinstance(data_files, Mapping):
        data_files = {s: list(p) if isinstance(p, tuple) else p for s, p in data_files.items()}
    download_config = (kwargs.get("download_config") or datasets.DownloadConfig()).copy()
    download_config.storage_options.update(kwargs.get("storage_options") or {})
    if kwargs.get("token") is not None:
        download_config.token = kwargs["token"]
    base_path = Path(kwargs.get("data_dir") or "").expanduser().resolve().as_posix()
    resolved = host.DataFilesDict(
        (split, _resolve(patterns, base_path, download_config))
        for split, patterns in host.sanitize_patterns(data_files).items()
    )
    with registered():
        return datasets.load_dataset("webdataset", data_files=resolved, **kwargs)


def _resolve(patterns: list[Any], base_path: str, download_config: Any) -> Any:
    storage = Storage(access_with(download_config.token, download_config.storage_options))

    def is_single_url(pattern: str) -> bool:
        """The Hub is left to `datasets`, which lists a folder there with one request."""
        is_hub = pattern.startswith(f"{datasets.config.HF_ENDPOINT}/")
        return (
            protocol_of(pattern) in ("http", "https", "s3") and is_literal(pattern) and not is_hub
        )

    def identity(url: str) -> tuple[str]:
        size, tag = storage.source(url).stat()
        return (tag or str(size),)

    files = host.DataFilesList([], [])
    expanded = [url for pattern in patterns for url in expand_braces(pattern)]
    for are_urls, group in groupby(expanded, is_single_url):
        urls = list(group)
        if are_urls:
            files = files + host.DataFilesList(
                urls, list(ordered_map(identity, urls, PARALLEL_REQUESTS))
            )
        else:
            files = files + host.DataFilesList.from_patterns(urls, base_path, None, download_config)
    return files
