"""Tells the versions of files on the Hub apart, with one listing for a whole folder."""

from functools import cache
from typing import Any

from .access import protocol_of
from .storage import Storage


class HubBlobs:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._listing = cache(self._list)

    def id_of(self, url: str) -> str | None:
        """None for a file that is elsewhere, or that its folder's listing lacks."""
        folder, _, name = url.rpartition("/")
        listing = self._listing(folder) if protocol_of(url) == "hf" else {}
        blob: str | None = listing.get(name, {}).get("blob_id")
        return blob

    def _list(self, folder: str) -> dict[str, dict[str, Any]]:
        from huggingface_hub.errors import HfHubHTTPError  # Slow, and local files do not need it.

        try:
            return self._storage.listing(folder, refresh=True)
        except (FileNotFoundError, HfHubHTTPError):
            return {}  # Asking for the file itself tells whether it is missing or private.
