"""Routes tar shards to our builder, by replacing stock's entry in the tables of `datasets`.

The steps by which `datasets` finds files, splits and a format are wrapped too. Each wrapper leaves
the result as it was unless tars are involved.
"""

import glob
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

from .._errors import public_url
from .._files.finding import describing, is_numbered, may_describe
from .._files.patterns import expand
from .._storage.volumes import SHORT_SUFFIXES, TAR
from . import internals, webdataset
from .install import install, uninstall
from .internals import Patches, Stock

Resolver = Callable[[str], list[str]]

_lock = threading.Lock()
_routes = Patches()
_holders: set[object] = set()
_must_match = ContextVar("must_match", default=False)


class _Unmatched(Exception):
    """`datasets` passes over a FileNotFoundError if the pattern holds a glob."""


def register() -> None:
    """From now on, `datasets.load_dataset` reads tar shards with this package."""
    _hold(register)


def unregister() -> None:
    """Undoes `register`. Datasets that are already loaded keep working."""
    _release(register)
    uninstall()


@contextmanager
def registered() -> Iterator[None]:
    holder = object()
    _hold(holder)
    try:
        yield
    finally:
        _release(holder)


@contextmanager
def every_pattern_matching() -> Iterator[None]:
    """For the patterns that a user gives as `data_files`. A card's patterns may match nothing."""
    token = _must_match.set(True)
    try:
        yield
    except _Unmatched as error:
        raise FileNotFoundError(*error.args) from None
    finally:
        _must_match.reset(token)


def _hold(holder: object) -> None:
    install()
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
    tables = internals.packaged_modules
    entry = webdataset.__name__, webdataset.CACHE_FORMAT
    _routes.set_item(tables._PACKAGED_DATASETS_MODULES, "webdataset", entry)
    for suffix in SHORT_SUFFIXES:
        _routes.set_item(getattr(tables, "_EXTENSION_TO_MODULE", {}), suffix, ("webdataset", {}))
        _routes.append(getattr(tables, "_MODULE_TO_EXTENSIONS", {}).get("webdataset", []), suffix)
        _routes.append(getattr(tables, "_ALL_ALLOWED_EXTENSIONS", []), suffix)
    _routes.wrap("load:PackagedDatasetModuleFactory.get_module", _with_every_pattern)
    _routes.wrap("data_files:resolve_pattern", _resolve_with_braces)
    _routes.wrap("data_files:_get_data_files_patterns", _splits_without_sidecars)
    _routes.wrap("load:infer_module_for_data_files_list", _format_without_sidecars)


def _with_every_pattern(stock: Stock, factory: Any) -> Any:
    is_ours = factory.name == "webdataset" and factory.data_files is not None
    with every_pattern_matching() if is_ours else nullcontext():
        return stock(factory)


def _resolve_with_braces(stock: Stock, pattern: str, *arguments: Any, **keywords: Any) -> Any:
    """A pattern of tars may be written as for webdataset."""
    is_ours = pattern.startswith("pipe:") or re.search(TAR, pattern)
    is_listing = is_ours and re.search("{|::|^pipe:", pattern)
    if not (is_listing or _must_match.get()):
        return stock(pattern, *arguments, **keywords)

    def files_of(name: str) -> list[str]:
        try:
            return list(stock(name, *arguments, **keywords))
        except FileNotFoundError:
            return []

    # The braces may be part of a file's name.
    if is_listing and not re.search("::|^pipe:", pattern) and (files := files_of(pattern)):
        return files
    files = []
    for name in expand(pattern) if is_listing else [pattern]:
        if not (found := files_of(name)):
            is_passed_over = glob.has_magic(pattern) and name != pattern
            kind = ValueError if is_passed_over else FileNotFoundError
            cause = f"No file was found for {public_url(name)!r}. Check the pattern."
            raise _Unmatched(cause) if _must_match.get() else kind(cause)
        files += found
    return files


def _splits_without_sidecars(
    stock: Stock, pattern_resolver: Resolver, *arguments: Any, **keywords: Any
) -> Any:
    """A file such as `train_manifest.json` makes no split of its own beside shards."""
    describes = cache(lambda: describing(pattern_resolver("**")))

    def resolve(pattern: str) -> list[str]:
        files = pattern_resolver(pattern)
        if all(map(may_describe, files)) and all(map(describes(), files)):
            raise FileNotFoundError(pattern)
        return files

    return stock(resolve, *arguments, **keywords)


def _format_without_sidecars(
    stock: Stock, data_files_list: list[str], *arguments: Any, **keywords: Any
) -> Any:
    """A folder's format is that of most of its files. What describes shards gets no vote."""
    describes = describing(data_files_list)
    voters = [file for file in data_files_list if not describes(file)]
    # `datasets` alone does not see `backup.tgz`, so that must not outvote a dataset beside it.
    seen = [file for file in voters if not file.endswith(SHORT_SUFFIXES) or is_numbered(file)]
    return stock(seen or voters, *arguments, **keywords)
