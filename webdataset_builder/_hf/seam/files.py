"""Wrappers for the steps by which `datasets` finds a dataset's files, splits and format.

Each leaves the result as it was unless tars are involved.
"""

import glob
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from ..._errors import public_url
from ..._files.patterns import expand
from ..._storage.names import SHORT_SUFFIXES, TAR, describing, is_numbered, may_describe
from .patches import Stock

Resolver = Callable[[str], list[str]]


def resolve_with_braces(stock: Stock, pattern: str, *arguments: Any, **keywords: Any) -> Any:
    """A pattern of tars may be written as for webdataset."""
    is_ours = pattern.startswith("pipe:") or re.search(TAR, pattern)
    if not is_ours or not re.search("{|::|^pipe:", pattern):
        return stock(pattern, *arguments, **keywords)

    def files_of(name: str) -> list[str]:
        try:
            return list(stock(name, *arguments, **keywords))
        except FileNotFoundError:
            return []

    # The braces may be part of a file's name.
    if not re.search("::|^pipe:", pattern) and (files := files_of(pattern)):
        return files
    if (names := expand(pattern)) == [pattern]:
        return stock(pattern, *arguments, **keywords)
    files = []
    for name in names:
        if not (found := files_of(name)):
            # `datasets` passes over a FileNotFoundError if the pattern holds a glob.
            kind = ValueError if glob.has_magic(pattern) else FileNotFoundError
            raise kind(f"No file was found for {public_url(name)!r}. Check the pattern.")
        files += found
    return files


def splits_without_sidecars(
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


def format_without_sidecars(
    stock: Stock, data_files_list: list[str], *arguments: Any, **keywords: Any
) -> Any:
    """A folder's format is that of most of its files. What describes shards gets no vote."""
    describes = describing(data_files_list)
    voters = [file for file in data_files_list if not describes(file)]
    # `datasets` alone does not see `backup.tgz`, so that must not outvote a dataset beside it.
    seen = [file for file in voters if not file.endswith(SHORT_SUFFIXES) or is_numbered(file)]
    return stock(seen or voters, *arguments, **keywords)
