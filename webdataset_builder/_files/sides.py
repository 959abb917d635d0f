"""The `join` option: which side data belongs to which shard."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from .._columns.side import Side
from .._errors import public_url
from .._storage.hub_blobs import HubBlobs
from .._storage.storage import Storage, threads_for
from .._tar.keys import KEY
from .._threads import ordered_map
from .pairing import base_name, paired, patterns_of
from .patterns import find_files

_SUFFIX = re.compile(
    r"\.(parquet|pq|tgz|zip|(tar|jsonl|json|ndjson)(\.(gz|bz2|xz|lz4|zstd?))?)$", re.IGNORECASE
)
# In a folder, the first of these that matches anything is taken.
_IN_FOLDER = ("*.parquet", "*.jsonl*", "*.tar", "*.tar.gz", "*.json")
_FORMS = "a path or pattern, a list of them, a Dataset, an Arrow table, or a dict of those by split"


class SideFile(NamedTuple):
    url: str
    is_shared: bool
    """Whether it serves all shards of a split."""


SideData: TypeAlias = Side | SideFile


def with_tables_prepared(join: Any, join_on: str | None) -> Any:
    """The option, with a `Side` in place of each table, so that its keys are sorted only once."""
    if isinstance(join, Mapping) and join:
        return {split: with_tables_prepared(each, join_on) for split, each in join.items()}
    if join is None or isinstance(join, Side):
        return join
    if hasattr(join, "with_format") and hasattr(join, "data"):
        # Only slicing a `Dataset` applies its `select` and `shuffle`.
        table = join.with_format("arrow")[:]
        return Side(table.replace_schema_metadata(join.features.arrow_schema.metadata), join_on)
    if hasattr(join, "__arrow_c_stream__"):
        return Side(pa.table(join), join_on)
    if not patterns_of(join, (), f"join must be {_FORMS}") or join == "":
        raise ValueError("join must name at least one file")
    return join


def sides_of_splits(
    storage: Storage, splits: Mapping[str, Sequence[str]], join: Any
) -> dict[str, list[SideData]]:
    if join is None:
        return {}
    if isinstance(join, Mapping):
        if unknown := set(map(str, join)) - set(map(str, splits)):
            raise ValueError(f"join names splits that data_files lacks: {sorted(unknown)}")
        no_rows = Side(pa.table({KEY: pa.array([], pa.string())}), None)
        return {s: _sides(storage, urls, join.get(s, no_rows)) for s, urls in splits.items()}
    found = iter(_sides(storage, list(chain(*splits.values())), join))
    return {split: list(islice(found, len(urls))) for split, urls in splits.items()}


def side_stamp(storage: Storage, side: SideData) -> object:
    """Changes when the side data does, and costs no read of a file."""
    if isinstance(side, Side):
        return side.digest()
    return public_url(side.url), *storage.source(side.url).stat()


def side_stamps(storage: Storage, splits: Mapping[str, Sequence[str]], join: Any) -> list[object]:
    """The stamp of each shard's side data."""
    sides = list(chain(*sides_of_splits(storage, splits, join).values()))
    blobs, files = HubBlobs(storage), [side for side in sides if isinstance(side, SideFile)]
    # A request for each file would use up the Hub's quota before the first row.
    stamps: dict[SideData, object] = {file: blobs.id_of(file.url) for file in files}
    others = [side for side in dict.fromkeys(sides) if not stamps.get(side)]
    threads = threads_for(files[0].url, 1) if files else 1
    found = ordered_map(partial(side_stamp, storage), others, threads)
    stamps.update(zip(others, found, strict=True))
    return [stamps[side] for side in sides]


def stem(url: str) -> str:
    return _SUFFIX.sub("", base_name(url))


def _sides(storage: Storage, urls: Sequence[str], join: Any) -> list[SideData]:
    if isinstance(join, Side):
        return [join] * len(urls)
    found = find_files(patterns_of(join, _IN_FOLDER, f"join must be {_FORMS}"), storage.access)
    if len(found) == 1:
        return [SideFile(found[0], True)] * len(urls)
    is_single = isinstance(join, str | os.PathLike)
    refusal = "join must name one table for all shards, or one file"
    return [SideFile(url, False) for url in paired(urls, found, stem, is_single, refusal)]
