"""The files of a join, and which of them is a shard's own.

A join is by key, whatever the files. A shard's own file is only the first place to look, which
spares reading the others as long as it has a row for every sample.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from multiprocessing.context import get_spawning_popen
from threading import Lock
from typing import Any, NamedTuple, Protocol, Self, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa

from .._columns.lookup import Lookup, loose_keys
from .._columns.side import Side
from .._columns.types import Schema
from .._errors import SchemaError, naming, public_url
from .._files.patterns import base_name, find_files, patterns_of
from .._options import Join, is_files, is_path
from .._progress import progress
from .._storage.storage import Storage, threads_for
from .._tar.buffers import Ints
from .._tar.keys import KEY
from .._threads import ordered_map
from .side_formats import read_side, stated_columns

_SUFFIX = re.compile(
    r"\.(parquet|pq|tgz|zip|(tar|jsonl|json|ndjson|[ct]sv)(\.(gz|bz2|xz|lz4|zstd?))?)$",
    re.IGNORECASE,
)
# In a folder, the first of these that matches anything is taken.
_IN_FOLDER = ("*.parquet", "*.jsonl*", "*.tar", "*.tar.gz", "*.csv*", "*.tsv*", "*.json")
SEVERAL_JOINS = "Join tables of different columns as join=[Join(first), Join(second)]"

T = TypeVar("T")
Wanted = frozenset[str] | None
"""Columns of a side file. None stands for all."""


def joins_in(option: Any, join_on: str | None) -> list[Join]:
    """The `join` option as a list, with a `Side` in place of each table."""
    if isinstance(option, Mapping):
        by_split = {split: joins_in(each, join_on) for split, each in option.items()}
        first, *others = by_split.values()
        if any(list(map(_manner, joins)) != list(map(_manner, first)) for joins in others):
            raise ValueError("join must join every split in the same way: only sources may differ")
        sources = ({s: joins[n].source for s, joins in by_split.items()} for n in range(len(first)))
        return [replace(join, source=each) for join, each in zip(first, sources, strict=True)]
    is_list = isinstance(option, list | tuple) and not is_files(option)
    listed = [] if option is None else option if is_list else [option]
    joins = [each if isinstance(each, Join) else Join(each) for each in listed]
    return [
        replace(j, source=_prepared(j.source, j.on or join_on), on=j.on or join_on) for j in joins
    ]


def _manner(join: Join) -> object:
    return join.on, join.key, join.columns, join.replace


def _prepared(source: Any, on: str | None) -> Any:
    if isinstance(source, Mapping):
        return {split: _prepared(each, on) for split, each in source.items()}
    if isinstance(source, Side) or is_files(source):
        return source
    if hasattr(source, "with_format"):
        # Only slicing a `Dataset` applies its `select` and `shuffle`.
        table = source.with_format("arrow")[:]
        return Side(table.replace_schema_metadata(source.features.arrow_schema.metadata), on)
    return Side(pa.table(source), on)


class Tars(Protocol):
    """Reads tars for this layer, which may not import the reader."""

    def table(self, url: str) -> tuple[pa.Table, Schema]: ...

    def first_keys(self, url: str) -> set[bytes]: ...


class Directory(NamedTuple):
    """The keys of all files of a join, laid end to end."""

    lookup: Lookup
    starts: Ints
    """The first row of each file."""


class SideFiles:
    """A shard's own file stays in memory while the shard is read. Any other stays for good.

    Threads share it. Each file is read by one of them, while the others that need it wait.
    """

    def __init__(
        self, urls: list[str], on: str | None, storage: Storage, tars: Tars, paired: list[str]
    ) -> None:
        """`paired` are the first two shards, if shards have files of their own."""
        self.urls, self._on, self._paired = urls, on, paired
        self._storage, self._tars = storage, tars
        self._in_use: WeakValueDictionary[str, Side] = WeakValueDictionary()
        self._held: dict[str | None, Side] = {}
        self._known: dict[str, Any] = {}
        self._locks: dict[tuple[int, str], Lock] = {}
        self.has_strays = False
        """Whether a sample's row has been found in another file than its shard's own."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Only a worker on this machine takes the tables along, since it can share their memory."""
        held = self._held.copy().items() if get_spawning_popen() else ()
        arguments = self.urls, self._on, self._storage, self._tars, self._paired
        return SideFiles, arguments, ({url: side for url, side in held if url}, self.has_strays)

    def __setstate__(self, state: tuple[dict[str, Side], bool]) -> None:
        held, self.has_strays = state
        for url, side in held.items():
            self._held[url] = self._in_use[url] = side

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def side(self, url: str, columns: Wanted, is_own: bool) -> Side:
        """It may have more columns than are wanted."""
        with self._turn(url), naming(url):
            side = self._in_use.get(url)
            if side is None or not side.has_read(columns):
                columns = columns if side is None or columns is None else columns.union(side.schema)
                side = read_side(self._storage.source(url), self._on, columns, self._tars.table)
                self._require_kinship(url, side.names)
                self._in_use[url] = side
            # The latest own file is held too, since the first pass follows inference on one shard.
            self._held[None if is_own else url] = side
        return side

    def columns(self, url: str, is_own: bool) -> list[str]:
        with naming(url):
            stated = stated_columns(self._storage.source(url), self._on)
        names = self.side(url, None, is_own).names if stated is None else stated
        self._require_kinship(url, names)
        return names

    def directory(self, columns: Wanted) -> Directory:
        """Files that are no shard's own will all be needed, so `columns` are read right away."""

        def keys_of(url: str) -> pa.ChunkedArray:
            side = self.side(url, frozenset() if self._paired else columns, bool(self._paired))
            if not (self._paired or len(side.table)):
                raise side.emptiness()
            return side.keys

        def made() -> Directory:
            reading = ordered_map(keys_of, self.urls, threads_for(self.urls[0], 1))
            keys = list(progress(reading, len(self.urls), "Joining", delay=1))
            type_ = pa.large_binary() if len({each.type for each in keys}) > 1 else keys[0].type
            chunks = [chunk.cast(type_) for each in keys for chunk in each.chunks]
            lookup = Lookup(pa.chunked_array(chunks, type_), loose_keys)
            return Directory(lookup, np.cumsum([0, *map(len, keys)]))

        return self._once("directory", made)

    def do_keys_restart(self, is_by_key: bool) -> bool:
        """Whether shards use the same keys, so that a row is meant only for its file's shard."""

        def found() -> bool:
            if is_by_key and set.intersection(*map(self._tars.first_keys, self._paired)):
                return True
            lookup = self.directory(frozenset()).lookup
            return 2 * sum(map(len, lookup.repeated())) >= len(lookup.strings)

        return len(self._paired) > 1 and self._once("restart", found)

    @property
    def stamps(self) -> dict[str, object]:
        """The identity of each file."""
        return self._once("stamps", lambda: self._storage.identities(self.urls, is_sure=True))

    @property
    def stamp(self) -> object:
        """Of all files together."""
        return self._once("stamp", self._stamp)

    def _stamp(self) -> object:
        if len(self.urls) == 1:
            return self.stamps[self.urls[0]]
        return hashlib.sha256(repr(list(self.stamps.values())).encode()).hexdigest()

    def _require_kinship(self, url: str, names: list[str]) -> None:
        """Files without a column in common are no parts of one table."""
        if not names:
            return
        first, its_names = self._known.setdefault("first columns", (url, names))
        if set(names).isdisjoint(its_names):
            raise SchemaError(
                f"the side file {public_url(first)!r} has the columns {its_names}, and "
                f"{public_url(url)!r} has only others: {names}",
                f"The files of one join are parts of one table. {SEVERAL_JOINS}",
            )

    def _once(self, name: str, make: Callable[[], T]) -> T:
        """`functools.cached_property` has one lock for all instances, or from Python 3.12 none."""
        with self._turn(name):
            if name not in self._known:
                self._known[name] = make()
        known: T = self._known[name]
        return known

    def _turn(self, name: str) -> Lock:
        # A process that was forked while a thread held a lock would wait for it for ever.
        return self._locks.setdefault((os.getpid(), name), Lock())


class InFiles(NamedTuple):
    """The side data of one shard, if it lies in files."""

    files: SideFiles
    own: str | None = None
    is_namesake: bool = False
    """Whether the own file has the shard's name, and not just its place in the list."""

    @property
    def holds_all(self) -> bool:
        """Whether the own file is still believed to have all rows that there are for the shard."""
        return bool(self.own) and not self.files.has_strays

    def first(self, columns: Wanted) -> Side:
        """The file in which the shard's rows are expected, or else just the first."""
        return self.files.side(self.own or self.files.urls[0], columns, bool(self.own))

    def columns(self) -> list[str]:
        files = self.files
        if self.own and not self.is_namesake:
            files.columns(files.urls[-1], True)  # The list may be one of different tables.
        return files.columns(self.own or files.urls[0], bool(self.own))


SideData = Side | InFiles


def sides_of_splits(
    join: Join, splits: Mapping[str, Sequence[str]], storage: Storage, tars: Tars
) -> dict[str, list[SideData]]:
    """The side data of each shard."""

    def sides(source: Any, shards: Sequence[str]) -> list[SideData]:
        if isinstance(source, Side):
            return [source] * len(shards)
        urls = find_files(patterns_of(source, _IN_FOLDER), storage.access)
        own, are_namesakes = _own_files(shards, urls, is_path(source))
        paired = list(dict.fromkeys(shards))[:2] if any(own) else []
        files = SideFiles(list(dict.fromkeys(urls)), join.on, storage, tars, paired)
        return [InFiles(files, url, are_namesakes) for url in own]

    if isinstance(join.source, Mapping):
        if unknown := set(map(str, join.source)) - set(map(str, splits)):
            raise ValueError(f"join names splits that data_files lacks: {sorted(unknown)}")
        no_rows = Side(pa.table({KEY: pa.array([], pa.string())}), None)
        return {split: sides(join.source.get(split, no_rows), s) for split, s in splits.items()}
    found = iter(sides(join.source, list(chain(*splits.values()))))
    return {split: list(islice(found, len(shards))) for split, shards in splits.items()}


def _own_files(
    shards: Sequence[str], urls: list[str], by_name: bool
) -> tuple[Sequence[str | None], bool]:
    """Each shard's namesake if there are any, or else the files in order if they are as many."""
    by_stem, stems = {_stem(url): url for url in urls}, list(map(_stem, shards))
    is_unambiguous = len(by_stem) == len(urls) and len(set(stems)) == len(set(shards))
    named = list(map(by_stem.get, stems)) if is_unambiguous else []
    if len(urls) == 1:
        return [None] * len(shards), False
    if len(urls) == len(shards) and not (by_name and named and all(named)):
        return urls, urls == named
    return named or [None] * len(shards), any(named)


def _stem(url: str) -> str:
    return _SUFFIX.sub("", base_name(url))


def side_stamps(sides: Sequence[SideData]) -> list[object]:
    """Changes when the side data of any of these shards does."""
    stamps: list[object] = []
    others: dict[str, object] = {}
    for data in sides:
        if isinstance(data, Side):
            stamps.append(data.digest())
        else:
            stamps.append(data.files.stamps[data.own or data.files.urls[0]])
    in_files = [data for data in sides if isinstance(data, InFiles)]
    for files in dict.fromkeys(data.files for data in in_files):
        others |= files.stamps if len(files.urls) > 1 else {}
    namesakes = {data.own for data in in_files if data.is_namesake}
    return stamps + [stamp for url, stamp in others.items() if url not in namesakes]
