"""Pairs shards with files that the user names for them: indexes, or side files."""

import glob
import os
import posixpath
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import unquote

from .._errors import public_url
from .._storage.access import protocol_of
from .._storage.volumes import uncut


def patterns_of(given: Any, in_folder: Sequence[str], refusal: str) -> list[Any]:
    """A folder stands for the first of the patterns `in_folder` that matches anything there."""
    is_single = isinstance(given, str | os.PathLike)
    patterns = [given] if is_single else given
    if not isinstance(patterns, list | tuple) or not all(
        isinstance(pattern, str | os.PathLike) for pattern in patterns
    ):
        raise ValueError(f"{refusal}, not {given!r:.200}")
    if is_single and in_folder and os.path.isdir(given):
        choices = [os.path.join(glob.escape(os.fspath(given)), each) for each in in_folder]
        return [next(filter(glob.glob, choices), choices[0])]
    return list(patterns)


def paired(
    urls: Sequence[str], found: list[str], stem: Callable[[str], str], by_name: bool, refusal: str
) -> list[str]:
    """A file for each shard: the one with its stem, if asked and possible, or else in order."""
    by_stem, stems = {stem(url): url for url in found}, list(map(stem, urls))
    is_unambiguous = len(by_stem) == len(found) and len(set(stems)) == len(set(urls))
    if by_name and is_unambiguous and by_stem.keys() >= set(stems):
        return [by_stem[each] for each in stems]
    if len(found) != len(urls):
        raise ValueError(
            f"{refusal} for each of the {len(urls)} shards, in the same order, but it names "
            f"{len(found)}"
        )
    return found


def base_name(url: str) -> str:
    name = posixpath.basename(uncut(public_url(url)))
    return unquote(name) if protocol_of(url) in ("http", "https") else name
