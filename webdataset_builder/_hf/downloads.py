"""Brings remote shards to disk for a cache build."""

import posixpath
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import datasets
from tqdm.auto import tqdm

from .._errors import public_url
from .._reader.download import download
from .._storage.access import protocol_of
from .._storage.storage import Storage, is_local
from . import host

PARALLEL_DOWNLOADS = 8


def local_copies(urls: Sequence[str], storage: Storage, dl_manager: Any) -> list[str]:
    """The Hub's files go to the Hub's cache, where earlier downloads are found again."""
    config = dl_manager.download_config
    folder = Path(config.cache_dir or datasets.config.DOWNLOADED_DATASETS_PATH).absolute()
    abandoned = threading.Event()

    def fetch(url: str) -> tuple[str, str]:
        # Errors name the copy, so it bears the shard's name.
        name = re.sub(r"[^\w.-]", "_", posixpath.basename(public_url(url)), flags=re.ASCII)[-100:]
        path = folder / f"{host.hash_url_to_filename(url)}-{name}"
        download(storage.source(url), path, config.force_download, abandoned)
        return url, str(path)

    on_hub = [url for url in urls if protocol_of(url) == "hf"]
    others = [url for url in urls if protocol_of(url) != "hf" and not is_local(url)]
    copies = dict(zip(on_hub, dl_manager.download(on_hub), strict=True)) if on_hub else {}
    if others:
        is_quiet = datasets.are_progress_bars_disabled() or None
        with ThreadPoolExecutor(PARALLEL_DOWNLOADS, "webdataset_builder") as pool:
            try:
                done = as_completed([pool.submit(fetch, url) for url in others])
                for future in tqdm(done, "Downloading shards", len(others), disable=is_quiet):
                    copies.update([future.result()])
            finally:
                # An error or Ctrl-C does not wait for the other downloads.
                abandoned.set()
                pool.shutdown(cancel_futures=True)
    return [copies.get(url, url.removeprefix("file://")) for url in urls]
