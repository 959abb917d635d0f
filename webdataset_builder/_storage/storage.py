"""Turns a URL into a `Source`."""

import os
from collections.abc import Iterable
from typing import Any

from .._errors import public_url
from .._threads import PARALLEL_REQUESTS, thread_count
from .access import Access, protocol_of
from .cached import CachedFile
from .local import LocalFile
from .remote import RemoteFile
from .retries import retried
from .source import Source
from .transport import Response
from .volumes import JoinedFile, volumes_of


class Storage:
    """Keeps each remote file it has met, and so its identity and its signed address."""

    def __init__(self, access: Access, use_mmap: bool = True) -> None:
        self.access, self._use_mmap = access, use_mmap
        self._remote: dict[str, RemoteFile] = {}
        self._joined: dict[str, JoinedFile] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.access, self._use_mmap)

    def source(self, url: str) -> Source:
        folder = self.access.shard_cache
        if folder and volumes_of(url):
            return JoinedFile(url, self.source)
        if folder and not is_local(url) and folder.can_keep(url, self.remote(url).version()):
            return CachedFile(self.remote(url), folder, self._use_mmap)
        return self.uncached(url)

    def uncached(self, url: str) -> Source:
        """For what is read only once, or is kept elsewhere."""
        if url in self._joined:
            return self._joined[url]
        if volumes_of(url):
            return self._joined.setdefault(url, JoinedFile(url, self.uncached))
        return LocalFile(url, self._use_mmap) if is_local(url) else self.remote(url)

    def remote(self, url: str) -> RemoteFile:
        return self._remote.get(url) or self._remote.setdefault(url, RemoteFile(url, self.access))

    def free_size(self, url: str) -> int | None:
        """The size of a file, if it can be had without a request."""
        return self.source(url).stat().size if is_local(url) else None

    def grants(self, urls: Iterable[str]) -> dict[str, tuple[str, Access]]:
        """What it takes to open these files later, by the URLs that may be stored."""
        return {public_url(url): (url, self.access) for url in urls if not is_local(url)}

    def names_in(self, folder: str) -> set[str] | None:
        """The names in a folder, from one listing. None where folders cannot be listed."""
        if protocol_of(folder) in ("http", "https") or "::" in folder:
            return None
        try:
            if is_local(folder):
                return set(os.listdir(folder.removeprefix("file://") or "."))
            return set(self.listing(folder))
        except (OSError, NotImplementedError):
            return None

    def listing(self, folder: str, **options: Any) -> dict[str, dict[str, Any]]:
        """What fsspec knows of each name in a remote folder."""
        fs, path = self.access.file_system(folder)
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
        for url in (file for each in urls for file in _files_of(each)):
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
