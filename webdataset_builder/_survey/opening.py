"""A reader and its shards, for the front ends that run without `datasets`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._files.finding import shards_among
from .._files.sides import sides_of_splits
from .._index.shard import Shard
from .._index.sidecars import shards_of_splits, with_sides
from .._options import Options
from .._reader.reader import Reader
from .._storage.access import Access


def open_reader(options: Options, access: Access) -> Reader:
    options.validate()
    return Reader.of(options, access, str(_datasets_cache()))


def open_splits(
    files: Mapping[str, Sequence[str]], options: Options, access: Access
) -> tuple[Reader, dict[str, list[Shard]]]:
    reader = open_reader(options, access)
    urls = {split: shards_among(listed, reader.storage) for split, listed in files.items()}
    sides = sides_of_splits(reader.storage, urls, reader.options.join)
    return reader, with_sides(shards_of_splits(reader.storage, urls, options.index_files), sides)


def _datasets_cache() -> Path:
    """Where `datasets` keeps its cache, so that all front ends share the indexes kept there."""
    home = os.getenv("HF_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.getenv("HF_DATASETS_CACHE") or Path(home, "datasets")).expanduser()
