"""The shards of a cache build: the identities that name the cache, and the copies that it reads."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import as_completed
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import datasets

from .._errors import logger, public_url
from .._index.shard import Shard
from .._progress import progress
from .._storage.identity import COMMIT, unsigned
from .._storage.storage import Storage, is_local
from .._storage.volumes import volumes_of
from .._threads import Pool, stoppable
from . import internals

PARALLEL_DOWNLOADS = 8


def content_of(
    splits: Mapping[str, Sequence[Shard]], storage: Storage, has_references: bool, is_sure: bool
) -> str:
    """Changes when a shard does, and not with a signature or a commit to other files."""
    identities = storage.identities([shard.url for shard in chain(*splits.values())], is_sure)

    def described(shard: Shard) -> object:
        """The commit matters only to references, which are read from it later."""
        url = public_url(shard.url)
        return url if has_references else re.sub(f"@{COMMIT}/", "/", url), identities[shard.url]

    return repr(
        [(str(split), [*map(described, splits[split])]) for split in sorted(splits, key=str)]
    )


def shows_changes(files: Any) -> bool:
    """Whether what `datasets` has noted of a split's files changes whenever one of them does.

    It notes a tag, or a repository and its revision, or nothing. It also reuses a download from a
    bucket whatever has changed.
    """
    notes = getattr(files, "origin_metadata", [()])
    are_exact = all(len(note) == 1 or (note and re.fullmatch(COMMIT, note[1])) for note in notes)
    return are_exact and not any(url.startswith("hf://buckets/") for url in files)


def is_built(cache_dir: str) -> bool:
    return Path(cache_dir, datasets.config.DATASET_INFO_FILENAME).exists()


def download_all(urls: Sequence[str], storage: Storage, config: datasets.DownloadConfig) -> None:
    """From now on, `storage` reads the remote ones among these files from copies on disk."""
    due = [url for url in dict.fromkeys(urls) if not is_local(url) and url not in storage.downloads]
    folder = Path(config.cache_dir or datasets.config.DOWNLOADED_DATASETS_PATH).absolute()

    def fetch(url: str) -> None:
        if copy := _in_hub_cache(url, config):
            storage.downloads[url] = copy, storage.hub_digest(url)
        else:
            name = re.sub(r"(?a)[^\w.{}-]", "_", posixpath.basename(public_url(url)))[-100:]
            path = folder / f"{internals.hash_url_to_filename(unsigned(url))}-{name}"
            storage.download(url, path, config.force_download)

    with Pool(PARALLEL_DOWNLOADS) as pool:
        done = as_completed([pool.submit(fetch, url) for url in due])
        for future in progress(done, len(due), "Downloading", delay=1):
            future.result()


def _in_hub_cache(url: str, config: datasets.DownloadConfig) -> str | None:
    """The Hub's client keeps the files of repositories, for all tools and revisions."""
    if not re.match("hf://(?!buckets/)", url) or volumes_of(url):
        return None
    config = config.copy()
    config.extract_compressed_file = False
    try:
        return str(stoppable(partial(internals.cached_path, url, config)))
    except Exception as error:
        # The client gives up at a single 503, and its message holds the signed address.
        logger.info("The Hub's client failed with %s", type(error).__name__)
    return None
