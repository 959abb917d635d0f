"""Routes tar shards to our builder, by replacing stock's entry in the tables of `datasets`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .._storage.names import SHORT_SUFFIXES
from . import install as seam
from . import webdataset
from .seam import files, host
from .seam.patches import Patches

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
    _routes.wrap("data_files:resolve_pattern", files.resolve_with_braces)
    _routes.wrap("data_files:_get_data_files_patterns", files.splits_without_sidecars)
    _routes.wrap("load:infer_module_for_data_files_list", files.format_without_sidecars)
