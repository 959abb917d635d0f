"""Routes tar shards to our builder, by replacing stock's entry in the tables of `datasets`."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import datasets
from packaging.specifiers import SpecifierSet

from . import hooks, host, webdataset
from .patches import Patches

SUPPORTED_DATASETS = SpecifierSet(">=5.0.1,<5.3")
# `x.tar.gz` and its like already count as `.tar`.
SHORT_SUFFIXES = (".tgz", ".tbz2", ".txz", ".tzst")

_lock = threading.Lock()
_routes = Patches()
_holders: set[object] = set()


def register() -> None:
    """From now on, `datasets.load_dataset` reads tar shards with this package."""
    _hold(register)


def unregister() -> None:
    """Undoes `register`. Datasets that are already loaded keep working."""
    _release(register)
    hooks.uninstall()


@contextmanager
def registered() -> Iterator[None]:
    holder = object()
    _hold(holder)
    try:
        yield
    finally:
        _release(holder)


def _hold(holder: object) -> None:
    if not SUPPORTED_DATASETS.contains(datasets.__version__, prereleases=True):
        warnings.warn(
            f"webdataset-builder supports datasets{SUPPORTED_DATASETS}, but "
            f"{datasets.__version__} is installed. Install a supported version.",
            stacklevel=3,
        )
    hooks.install()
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
        _routes.set_item(tables._EXTENSION_TO_MODULE, suffix, ("webdataset", {}))
        _routes.append(tables._MODULE_TO_EXTENSIONS["webdataset"], suffix)
        _routes.append(tables._ALL_ALLOWED_EXTENSIONS, suffix)
