"""Brings remote shards to disk for a cache build."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
from tqdm.auto import tqdm

from .._reader.download import download
from .._storage.access import protocol_of
from .._storage.storage import Storage, is_local
from .._threads import ordered_map
from . import host

PARALLEL_DOWNLOADS = 8


def local_copies(urls: Sequence[str], storage: Storage, dl_manager: Any) -> list[str]:
    """The Hub's files go to the Hub's cache, where earlier downloads are found again."""
    config = dl_manager.download_config
    folder = Path(config.cache_dir or datasets.config.DOWNLOADED_DATASETS_PATH).absolute()

    def fetch(url: str) -> tuple[str, str]:
        path = folder / host.hash_url_to_filename(url)
        download(storage.source(url), path, config.force_download)
        return url, str(path)

    on_hub = [url for url in urls if protocol_of(url) == "hf"]
    others = [url for url in urls if protocol_of(url) != "hf" and not is_local(url)]
    copies = dict(zip(on_hub, dl_manager.download(on_hub), strict=True)) if on_hub else {}
    if others:
        fetched = ordered_map(fetch, others, PARALLEL_DOWNLOADS)
        is_quiet = datasets.are_progress_bars_disabled() or None
        copies |= dict(iter(tqdm(fetched, "Downloading shards", len(others), disable=is_quiet)))
    return [copies.get(url, url.removeprefix("file://")) for url in urls]
