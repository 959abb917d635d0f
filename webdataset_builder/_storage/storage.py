"""Turns a URL into a `Source`."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._errors import public_url
from .._threads import PARALLEL_REQUESTS, ordered_map, thread_count
from .access import CLOUDS, Access, protocol_of
from .cache.shards import CachedFile
from .identity import COMMIT, identity, storable_url
from .local import Downloaded, LocalFile, download
from .remote.file import RemoteFile
from .remote.transport import Response, retried
from .source import Source
from .volumes import JoinedFile, volumes_of


class Storage:
    """Remembers each remote file it has met, and so its version and its signed address."""

    def __init__(self, access: Access, use_mmap: bool = False) -> None:
        self.access, self._use_mmap = access, use_mmap
        self.downloads: dict[str, tuple[str, str | None]] = {}
        """By URL, the path and the tag of a copy that is read in place of the remote file."""
        self._remote: dict[str, RemoteFile] = {}
        self._joined: dict[str, JoinedFile] = {}
        self._hub_listings: dict[str, dict[str, dict[str, Any]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.access, self._use_mmap), {"downloads": self.downloads}

    def source(self, url: str) -> Source:
        if url in self.downloads or not (folder := self.access.shard_cache):
            return self.uncached(url)
        if volumes_of(url):
            return JoinedFile(url, self.source)
        origin = exact = self.uncached(url)
        if isinstance(origin, RemoteFile):
            version = origin.version()
            exact = origin.held_to(version.tag)
        elif folder.lies_apart_from(url.removeprefix("file://")):
            version = origin.stat()
        else:
            return origin
        entry = folder.entry(url, version)
        return CachedFile(origin, exact, version, folder, entry) if entry else origin

    def download(self, url: str, path: Path, force: bool) -> None:
        """From now on, the file is read from an up-to-date copy at `path`."""
        self.downloads[url] = str(path), download(self.uncached(url), self._exact(url), path, force)

    def identities(self, urls: Sequence[str], is_sure: bool) -> dict[str, object]:
        """The `identity` of each file. On the Hub, a request for each would use up the quota."""
        found: dict[str, object] = {url: self.hub_digest(url) for url in urls}
        others = [url for url in found if not found[url]]
        threads = 1 if all(map(is_local, others)) else PARALLEL_REQUESTS
        asked = ordered_map(lambda url: identity(self._exact(url), is_sure), others, threads)
        return found | dict(zip(others, asked, strict=True))

    def _exact(self, url: str) -> Source:
        """The uncached file, whose reads give the bytes of its tag or raise `OtherVersion`."""
        source = self.uncached(url)
        if isinstance(source, JoinedFile):
            return JoinedFile(url, self._exact)
        return source.held_to(source.version().tag) if isinstance(source, RemoteFile) else source

    def uncached(self, url: str) -> Source:
        """For what is read only once, or is kept elsewhere."""
        if url in self.downloads:
            return Downloaded(url, self._use_mmap, *self.downloads[url])
        if url in self._joined:
            return self._joined[url]
        if volumes_of(url):
            return self._joined.setdefault(url, JoinedFile(url, self.uncached))
        return LocalFile(url, self._use_mmap) if is_local(url) else self.remote(url)

    def remote(self, url: str) -> RemoteFile:
        return self._remote.get(url) or self._remote.setdefault(url, RemoteFile(url, self.access))

    def free_size(self, url: str) -> int | None:
        """The size of a file, if it can be had without a request."""
        return self.uncached(url).stat().size if is_local(url) else None

    def grants(self, urls: Iterable[str]) -> dict[str, tuple[str, Access]]:
        """What it takes to open these files later, by the URLs that may be stored."""
        remote, spellings = [url for url in urls if not is_local(url)], (public_url, storable_url)
        return {spell(url): (url, self.access) for url in remote for spell in spellings}

    def names_in(self, folder: str) -> set[str] | None:
        """The names in a folder, from one listing. None where folders cannot be listed."""
        if protocol_of(folder) in ("http", "https") or "::" in folder:
            return None
        try:
            if is_local(folder):
                return set(os.listdir(folder.removeprefix("file://") or "."))
            return set(self._listing(folder))
        except (OSError, NotImplementedError):
            return None

    def hub_digest(self, url: str) -> str | None:
        """Tells the versions of a file on the Hub apart, with one listing for its whole folder.

        None for a file that is elsewhere, or that the listing lacks.
        """
        if protocol_of(url) != "hf" or "::" in url:
            return None
        from huggingface_hub.errors import HfHubHTTPError  # Slow, and local files do not need it.

        folder, _, name = url.rpartition("/")
        if folder not in self._hub_listings:
            may_change = not re.search(f"@{COMMIT}/", url)
            # Asking for the file itself tells whether it is missing or private.
            with suppress(FileNotFoundError, HfHubHTTPError):
                self._hub_listings[folder] = self._listing(folder, refresh=may_change)
        entry = self._hub_listings.setdefault(folder, {}).get(name, {})
        return entry.get("blob_id") or entry.get("xet_hash")  # A bucket has no blobs.

    def _listing(self, folder: str, **options: Any) -> dict[str, dict[str, Any]]:
        """What fsspec knows of each name in a remote folder."""
        fs, path = self.access.file_system(folder)
        if protocol_of(folder) in CLOUDS:
            fs.invalidate_cache(path)  # It would keep an earlier listing for ever.
        entries = retried(lambda: fs.ls(path, detail=True, **options), folder, self.access.patience)
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in entries}


class CurrentSources:
    """The sources of one pass. Before the shard cache serves one, its host is asked for changes."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        # None stands for an answer that has been taken.
        self._answers: dict[str, Response | None] = {}

    def expect(self, urls: Iterable[str]) -> None:
        """Asks ahead, so that the pass need not wait for the answers."""
        if not self._storage.access.shard_cache:
            return
        streamed = (url for url in urls if url not in self._storage.downloads)
        for url in (file for each in streamed for file in _files_of(each)):
            if url not in self._answers and not is_local(url):
                self._answers[url] = self._storage.remote(url).ask_version()

    def source(self, url: str) -> Source:
        self.expect([url])
        for file in _files_of(url):
            if answer := self._answers.get(file):
                self._answers[file] = None
                self._storage.remote(file).note_version(answer)
        return self._storage.source(url)

    def close(self) -> None:
        for answer in filter(None, self._answers.values()):
            answer.close()


def _files_of(url: str) -> list[str]:
    return volumes_of(url) or [url]


def is_local(url: str) -> bool:
    return protocol_of(url) == "file"


def path_of(url: str) -> str | None:
    """Where a file lies on this machine, for those who write beside it or hand it on."""
    return url.removeprefix("file://") if is_local(url) else None


def has_neighbours(url: str) -> bool:
    """Whether other files can be reached beside this one. A signature opens one file only."""
    return is_local(url) or not ("?" in url or "::" in url)


def threads_for(url: str, num_threads: int | None, requests: int = PARALLEL_REQUESTS) -> int:
    """How many files like this one to work on at once: the cores set the pace, or the network."""
    return thread_count(num_threads) if is_local(url) else requests
