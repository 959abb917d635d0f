"""Brings remote shards to disk for a cache build."""

import posixpath
import re
from collections.abc import Sequence
from concurrent.futures import as_completed
from pathlib import Path
from typing import Any

import datasets
from tqdm.auto import tqdm

from .._errors import logger, public_url
from .._storage.access import protocol_of
from .._storage.identity import address_of
from .._storage.storage import Storage, path_of
from .._storage.volumes import volumes_of
from .._threads import Pool
from . import internals

PARALLEL_DOWNLOADS = 8


def local_copies(urls: Sequence[str], storage: Storage, dl_manager: Any) -> list[str]:
    paths = {url: path for url in urls if (path := path_of(url))}
    if on_hub := [url for url in urls if protocol_of(url) == "hf" and not volumes_of(url)]:
        paths |= _in_hub_cache(on_hub, dl_manager)
    if others := [url for url in urls if url not in paths]:
        paths |= _downloaded(others, storage, dl_manager.download_config)
    return [paths[url] for url in urls]


def _in_hub_cache(urls: list[str], dl_manager: Any) -> dict[str, str]:
    """Paths of the shards that the Hub's client can fetch. Its cache outlasts revisions."""
    try:
        return dict(zip(urls, dl_manager.download(urls), strict=True))
    except Exception as error:
        # The client gives up at a single 503, and its message holds the signed address.
        logger.info("The Hub's client failed with %s", type(error).__name__)
    if len(urls) == 1:
        return {}
    return {url: path for one in urls for url, path in _in_hub_cache([one], dl_manager).items()}


def _downloaded(urls: list[str], storage: Storage, config: Any) -> dict[str, str]:
    folder = Path(config.cache_dir or datasets.config.DOWNLOADED_DATASETS_PATH).absolute()

    def fetch(url: str) -> None:
        name = re.sub(r"(?a)[^\w.{}-]", "_", posixpath.basename(public_url(url)))[-100:]
        path = folder / f"{internals.hash_url_to_filename(address_of(url))}-{name}"
        storage.download(url, path, config.force_download)

    is_quiet = datasets.are_progress_bars_disabled() or None
    with Pool(PARALLEL_DOWNLOADS) as pool:
        done = as_completed([pool.submit(fetch, url) for url in urls])
        for future in tqdm(done, "Downloading shards", len(urls), disable=is_quiet):
            future.result()
    return {url: storage.downloads[url] for url in urls}
