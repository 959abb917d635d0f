"""The Python call that loads what a command was given, and short patterns for lists of shards."""

import fnmatch
import glob
import posixpath
import string
from argparse import Namespace
from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any

from .._corpus import Corpus
from .._errors import public_url
from .._files.patterns import expand, folder_of, is_literal
from .._index.shard import Shard
from .._storage.storage import Storage
from .._storage.volumes import volumes_of
from .arguments import given_options


def call_lines(arguments: Namespace, corpus: Corpus) -> list[str]:
    split = "train" if "train" in corpus.splits else next(iter(corpus.splits))
    options = {"split": split, "streaming": True, **given_options(arguments)}
    if arguments.join:
        options["join"] = public_url(arguments.join)
    if corpus.home and corpus.home.address:
        address = dict(corpus.home.address)
        return _load_dataset(address.pop("path"), address | options)
    patterns = list(map(public_url, arguments.shards))
    files: Any = _single(patterns)
    if corpus.home or any(map(folder_of, patterns)):
        storage = corpus.load.storage
        files = {s: _single(patterns_for(shards, storage)) for s, shards in corpus.splits.items()}
    elif any(expand(pattern) != [pattern] for pattern in patterns):
        # `load` looks up long lists of URLs in parallel.
        call = f"ds = webdataset_builder.load({files!r}, {_keywords(options)})"
        return ["import webdataset_builder", call]
    return _load_dataset("webdataset", {"data_files": files, **options})


def patterns_for(shards: Sequence[Shard], storage: Storage, base: str = "") -> list[str]:
    """A glob for each folder where one names just these shards, in order. Relative to `base`."""
    files = [public_url(url) for shard in shards for url in volumes_of(shard.url) or [shard.url]]
    patterns = []
    for folder, run in groupby(files, posixpath.dirname):
        names = list(map(posixpath.basename, run))
        start = _common_start(names).rstrip(string.digits)
        end = _common_start([name[::-1] for name in names])[::-1].lstrip(string.digits)
        pattern = f"{glob.escape(start)}*{glob.escape(end)}"
        matched = sorted(fnmatch.filter(storage.names_in(folder) or (), pattern))
        place = f"{folder}/".removeprefix(base)
        if len(names) > 1 and matched == names:
            patterns.append(glob.escape(place) + pattern)
        else:
            paths = [place + name for name in names]
            patterns += [path if is_literal(path) else glob.escape(path) for path in paths]
    return patterns


def _common_start(names: list[str]) -> str:
    columns = takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    return "".join(letters[0] for letters in columns)


def _load_dataset(path: str, keywords: dict[str, Any]) -> list[str]:
    return [
        "import datasets, webdataset_builder",
        "webdataset_builder.register()",
        f"ds = datasets.load_dataset({path!r}, {_keywords(keywords)})",
    ]


def _keywords(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def _single(patterns: list[str]) -> str | list[str]:
    return patterns[0] if len(patterns) == 1 else patterns
