"""Wrappers for the steps by which `datasets` finds a dataset's files, splits and format.

Each leaves the result as it was unless tars are involved.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from .._storage.names import SHORT_SUFFIXES, TAR, describing, is_numbered, may_describe
from .._storage.patterns import expand
from .patches import Stock

Resolver = Callable[[str], list[str]]


def resolve_with_braces(stock: Stock, pattern: str, *arguments: Any, **keywords: Any) -> Any:
    """A pattern of tars may be written as for webdataset."""
    is_ours = pattern.startswith("pipe:") or re.search(TAR, pattern)
    if not is_ours or (patterns := expand(pattern)) == [pattern]:
        return stock(pattern, *arguments, **keywords)
    try:
        return [file for each in patterns for file in stock(each, *arguments, **keywords)]
    except FileNotFoundError as missing:
        try:
            # The braces may be part of a file's name.
            return stock(pattern, *arguments, **keywords)
        except (FileNotFoundError, ValueError):
            raise missing from None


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
