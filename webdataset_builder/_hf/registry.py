"""Routes tar shards to our builder, by replacing stock's entry in the tables of `datasets`."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import host, seam, webdataset
from .patches import Patches, Stock

# `x.tar.gz` and its like already count as `.tar`.
SHORT_SUFFIXES = (".tgz", ".tbz2", ".txz", ".tzst")
_SHARD = re.compile(r"(.*)\.(tar(\.(gz|bz2|xz|zst|lz4))?|tgz|tbz2|txz|tzst)")
_SIDECAR = re.compile(r"(.*?)(_stats\.json|(\.tar)?\.(idx|json|parquet))")

_lock = threading.Lock()
_routes = Patches()
_holders: set[object] = set()


def register() -> None:
    """From now on, `datasets.load_dataset` reads tar shards with this package."""
    _hold(register)


def unregister() -> None:
    """Undoes `register`. Datasets that are already loaded keep working."""
    _release(register)
    seam.uninstall()


@contextmanager
def registered() -> Iterator[None]:
    holder = object()
    _hold(holder)
    try:
        yield
    finally:
        _release(holder)


def _hold(holder: object) -> None:
    seam.install()
    with _lock:
        if not _holders:
            _route()
        _holders.add(holder)


def _release(holder: object) -> None:
    with _lock:
        _holders.discard(holder)
        if not _holders:
            _routes.close()


def _route() -> None:
    tables = host.packaged_modules
    entry = webdataset.__name__, webdataset.CACHE_FORMAT
    _routes.set_item(tables._PACKAGED_DATASETS_MODULES, "webdataset", entry)
    for suffix in SHORT_SUFFIXES:
        _routes.set_item(getattr(tables, "_EXTENSION_TO_MODULE", {}), suffix, ("webdataset", {}))
        _routes.append(getattr(tables, "_MODULE_TO_EXTENSIONS", {}).get("webdataset", []), suffix)
        _routes.append(getattr(tables, "_ALL_ALLOWED_EXTENSIONS", []), suffix)
    _routes.wrap("load:infer_module_for_data_files_list", _infer_without_sidecars)


def _infer_without_sidecars(
    stock: Stock, data_files_list: list[str], *arguments: Any, **keywords: Any
) -> Any:
    """A folder's format is that of most of its files. What describes a shard gets no vote."""
    stems = {match[1] for match in map(_SHARD.fullmatch, data_files_list) if match}
    matches = zip(data_files_list, map(_SIDECAR.fullmatch, data_files_list), strict=True)
    voters = [path for path, match in matches if not (match and match[1] in stems)]
    return stock(voters, *arguments, **keywords)
