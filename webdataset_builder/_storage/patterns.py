"""Patterns to the URLs of shards: braces, globs, folders, and the sidecars among them."""

import glob
import os
import re
from collections.abc import Iterable
from itertools import chain

from braceexpand import braceexpand

from .._errors import MissingShardError, public_url
from .access import Access, protocol_of
from .storage import is_local

_SHARD = re.compile(r"\.(tar(\.\w+)?|tgz|tbz2?|txz|tzst|zip)$", re.IGNORECASE)
_SIDECAR = re.compile(
    r"(\.(idx|index|jsonl?|parquet|md|txt|ya?ml|[ct]sv|sqlite|uuid|log|md5|sha\d*|lock)|/__len__)$",
    re.IGNORECASE,
)


def expand_braces(pattern: str | os.PathLike[str]) -> list[str]:
    pattern = os.fspath(pattern)
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    return list(braceexpand(pattern, escape=False))


def is_literal(url: str) -> bool:
    """In an HTTP address, `?` opens the query and brackets enclose a host."""
    if protocol_of(url) in ("http", "https"):
        return "*" not in public_url(url)
    return not glob.has_magic(url)


def without_sidecars(urls: Iterable[str]) -> list[str]:
    """A shard may have any name, so files are only taken for sidecars next to something else."""
    urls = list(urls)
    return [url for url in urls if not _SIDECAR.search(public_url(url))] or urls


def find_shards(patterns: Iterable[str | os.PathLike[str]], access: Access) -> list[str]:
    """For the front ends that have no `datasets` to resolve patterns for them."""
    return without_sidecars(find_files(patterns, access))


def find_files(patterns: Iterable[str | os.PathLike[str]], access: Access) -> list[str]:
    urls = []
    for pattern in chain.from_iterable(map(expand_braces, patterns)):
        matches = _matches(pattern, access)
        if not matches:
            remedy = "Check the path or pattern"
            raise MissingShardError("no such file was found", remedy).in_shard(pattern)
        urls += matches
    return urls


def _matches(pattern: str, access: Access) -> list[str]:
    if is_local(pattern):
        pattern = os.path.abspath(os.path.expanduser(pattern.removeprefix("file://")))
        if os.path.isfile(pattern):
            return [pattern]
        if os.path.isdir(pattern):
            return list(filter(_SHARD.search, _matches(f"{glob.escape(pattern)}/**", access)))
        return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    if pattern.endswith("/"):
        return list(filter(_SHARD.search, _matches(f"{pattern}**", access)))
    if is_literal(pattern):
        return [pattern]
    fs, path = access.file_system(pattern)
    found = fs.glob(path, detail=True)
    return sorted(fs.unstrip_protocol(name) for name in found if found[name]["type"] == "file")
