"""Pairs shards with files that the user names for them: indexes, or side files."""

import glob
import os
import posixpath
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from .._errors import public_url
from .._storage.access import protocol_of
from .._storage.volumes import uncut


def patterns_of(given: Any, in_folder: Sequence[str]) -> list[Any]:
    """A folder stands for the first of the patterns `in_folder` that matches anything there."""
    if not isinstance(given, str | os.PathLike):
        return list(given)
    if not os.path.isdir(given):
        return [given]
    choices = [os.path.join(glob.escape(os.fspath(given)), each) for each in in_folder]
    return [next(filter(glob.glob, choices), choices[0])]


def base_name(url: str) -> str:
    name = posixpath.basename(uncut(public_url(url)))
    return unquote(name) if protocol_of(url) in ("http", "https") else name
