"""A side table: columns that `join` adds to samples by key. No column is ever copied whole."""

import ctypes
import hashlib
import json
import pickle
import platform
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from itertools import accumulate
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import Arena
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._errors import SchemaError
from .._tar.buffers import Ints
from .._tar.keys import KEY, URL
from .._tar.members import name_text
from . import types
from .encode import encode, take_scattered
from .lookup import Lookup, as_bytes, loose_keys, normal_keys
from .selection import ABSENT, array_at, paths_in, splits_of, value_at
from .types import NULL, Media, Schema, Type

SPELL_ALIKE = (
    "Give the side table a column of strings that are spelled as the samples' keys are, or as the "
    "names of their members, and name it with join_on"
)
FEWEST_CHUNK_ROWS, SMALLEST_CHUNK = 1 << 16, 16 << 20
MOST_DIGESTED_AT_ONCE = 1 << 20
# NeMo lists the second segment of `a.wav` as `a-sub1.wav`, though the tar has no such member.
_LATER_SEGMENT = r"-sub[0-9]+(\.\w+)?$"


def key_choices(on: str | None) -> list[str]:
    return [on] if on else [KEY, "key"]


def key_column(names: Sequence[str], on: str | None, title: str) -> str:
    choices = key_choices(on)
    if found := [name for name in choices if name in names]:
        return found[0]
    raise SchemaError(
        f"{title} has no column {' or '.join(map(repr, choices))}; its columns are {list(names)}",
        "Pass join_on, with the column that holds a sample's key or the name of one of its members",
    )


class Shared(NamedTuple):
    """The attributes of a `Side`, with their buffers in memory that several processes map."""

    pickled: bytes
    arena: Arena
    places: list[tuple[int, int]]
    """The offset and the size of each buffer."""


class Side:
    def __init__(
        self,
        table: pa.Table,
        on: str | None,
        title: str = "the side table",
        schema: Schema | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        """`schema` has the types, if we made the table. `names` also has the columns not read."""
        self.title, names = title, names or table.column_names
        self.key = key_column(names, on, title)
        self.names = [name for name in names if name not in (self.key, KEY, URL)]
        """The columns that it can add."""
        if len(set(names)) < len(names):
            raise SchemaError(f"{title} has two columns of one name: {names}", "Rename one")
        if URL in table.column_names:
            table = table.drop_columns(URL)
        if table[self.key].null_count:
            table = table.filter(table[self.key].is_valid())
        self.table = pa.Table.from_batches(in_large_chunks(table.to_batches()), table.schema)
        known = schema or _media_of(table.schema)
        self.schema = {n: known[n] if n in known else self._type_of(n) for n in table.column_names}
        self._digests: dict[tuple[str, bool], str] = {}
        self._shared: Shared | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any] | Shared:
        """Workers that are spawned map one copy of a large table, as forked ones share it."""
        if get_spawning_popen() is None or self.table.nbytes < SMALLEST_CHUNK:
            own = {name: v for name, v in vars(self).items() if name not in ("keys", "lookup")}
            return own | {"_shared": None}
        if self._shared:
            return self._shared
        self.__setstate__(shared := _in_shared_memory(vars(self)))
        if platform.libc_ver()[0] == "glibc":  # It would keep the memory that the table has left.
            ctypes.CDLL(None).malloc_trim(0)
        return shared

    def __setstate__(self, state: dict[str, Any] | Shared) -> None:
        if isinstance(state, Shared):
            memory = memoryview(state.arena.buffer)
            buffers = (memory[start : start + size] for start, size in state.places)
            state = pickle.loads(state.pickled, buffers=buffers) | {"_shared": state}
        vars(self).update(state)

    @cached_property
    def keys(self) -> pa.ChunkedArray:
        """As bytes, and spelled as `normal_keys` spells them."""
        column = self.table[self.key]
        is_plain = column.type in (pa.string(), pa.binary())
        arrays = (chunk if is_plain else as_one_array(chunk) for chunk in column.chunks)
        chunks: list[Any] = [as_bytes(array) for array in arrays if len(array)]
        if any(chunk is None for chunk in chunks):
            cause = f"the column {self.key!r} of {self.title} holds {column[0].as_py()!r:.80}"
            raise SchemaError(f"{cause}, which is no key", SPELL_ALIKE)
        keys = pa.chunked_array(map(normal_keys, chunks), chunks[0].type if chunks else pa.binary())
        if self._has_offsets and pc.any(pc.match_substring_regex(keys, _LATER_SEGMENT)).as_py():
            raise self._segments()
        return keys

    @cached_property
    def lookup(self) -> Lookup:
        lookup = Lookup(self.keys, loose_keys)
        for keys in lookup.repeated():
            if self._has_offsets:
                raise self._segments()
            raise SchemaError(
                f"{self.title} has the key {name_text(keys[0].as_py())!r} twice",
                "Keep one row for each key. If keys repeat from shard to shard, pass one side "
                "file for each shard",
            )
        return lookup

    @property
    def has_numbers_as_keys(self) -> bool:
        return bool(pa.types.is_integer(self.table[self.key].type))

    @property
    def _has_offsets(self) -> bool:
        """Whether some rows start in the middle of their recording, as NeMo notes it."""
        is_number = self.schema.get("offset") in (types.INT, types.FLOAT)
        return is_number and bool(pc.max(self.table["offset"]).as_py())

    def _segments(self) -> SchemaError:
        return SchemaError(
            f"{self.title} has several rows for one recording, each with its `offset`, and "
            "segments are not supported",
            "Write each segment as a sample of its own, or gather the segments of a recording in "
            "one row",
        )

    def emptiness(self) -> SchemaError:
        remedy = "Write it again, or leave it out of `join` if it is meant to be"
        return SchemaError(f"{self.title} is empty", remedy)

    def digest(self, wanted: Collection[str] | None = None, at_once: bool = False) -> str:
        """Of the keys and the wanted columns. It is the same in every process.

        Version 0.1 digested each column `at_once`, which copies it. That gives another result only
        for a table of many rows, or with nulls inside its values.
        """
        names = [name for name in self.schema if wanted is None or name in (self.key, *wanted)]
        is_whole = at_once or len(self.table) <= MOST_DIGESTED_AT_ONCE
        step = len(self.table) + 1 if is_whole else FEWEST_CHUNK_ROWS
        for name in (name for name in names if (name, at_once) not in self._digests):
            digest = hashlib.sha256(f"{name} {types.describe(self.schema[name])}".encode())
            for start in range(0, len(self.table) or 1, step):
                array = as_one_array(self.table[name][start : start + step])
                is_valid = array.is_valid().to_numpy(zero_copy_only=False)
                # What lies under a null, or after a slice, is arbitrary. `take` leaves it behind.
                if not is_whole or (pa.types.is_nested(array.type) and not at_once):
                    array = array.take(np.flatnonzero(is_valid))
                digest.update(np.packbits(is_valid).data)
                digest.update(pa.record_batch([array.drop_null()], [""]).serialize())
            self._digests[name, at_once] = digest.hexdigest()
        return " ".join([self.key, *(self._digests[name, at_once] for name in names)])

    def has_read(self, columns: Collection[str] | None) -> bool:
        """Whether it holds those of the columns that its file has. None stands for all."""
        return all(n in self.schema for n in self.names if columns is None or n in columns)

    def has(self, name: str) -> bool:
        """Whether the name is one of the columns that were read, or a path that a row has."""
        if name in self.paths():
            return True
        is_path = any(column in self.names for column, _ in splits_of(name))
        return is_path and any(v is not None for v in self.values(name, np.arange(len(self.table))))

    def paths(self) -> list[str]:
        read = [name for name in self.names if name in self.schema]
        return [path for name in read for path in paths_in(name, self.schema[name])]

    def column(self, name: str, rows: Ints) -> tuple[pa.Array, Type]:
        """Some rows of a column, or of a path into one, with their type."""
        for column, path in splits_of(name):
            if column in self.schema:
                if found := array_at(self._taken(column, rows), self.schema[column], path):
                    return _stored(*found), found[1]
                break
        values = self.values(name, rows)
        return encode(values, type_ := types.type_of(values)), type_

    def values(self, name: str, rows: Ints) -> list[Any]:
        """The plain path of `column`."""
        for column, path in splits_of(name):
            if column in self.schema:
                type_, wholes = self.schema[column], self._taken(column, rows).to_pylist()
                values = (value_at(_as_python(whole, type_), path) for whole in wholes)
                return [None if value is ABSENT else value for value in values]
        return [None] * len(rows)

    def _taken(self, column: str, rows: Ints) -> pa.Array:
        return as_one_array(take_scattered(self.table[column], rows))

    def _type_of(self, name: str) -> Type:
        column = self.table[name]
        try:
            arrays = map(as_one_array, column.chunks or [column])
            return reduce(types.join, (_type_of_array(array, column.type) for array in arrays))
        except (pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            cause = f"the column {name!r} of {self.title} cannot be joined: {error}"
            raise SchemaError(cause, "Convert it, or pick the others with `columns`") from None


class Rows(NamedTuple):
    """The rows that one side table has for some samples of a chunk."""

    side: Side
    samples: Ints
    """Ascending."""
    rows: Ints


class Match(NamedTuple):
    """What one join has for the samples of a chunk."""

    found: Sequence[Rows]
    """By side table. The one that is searched first is always listed, even if it has no row."""
    columns: Mapping[str, str]
    """The columns that it feeds, each with the side's column, or a path into one."""
    replaces: bool

    def samples_with(self, entry: str | None = None) -> Ints:
        """The samples that have a row, or a value for this one of the side's columns."""
        if entry is None:
            return np.concatenate([each.samples for each in self.found])
        valid = (each.side.column(entry, each.rows)[0].is_valid() for each in self.found)
        pairs = zip(self.found, valid, strict=True)
        return np.concatenate([each.samples[pc.indices_nonzero(v).to_numpy()] for each, v in pairs])


def in_large_chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Every look-up visits every chunk of a column, so small ones are combined."""

    def combined() -> pa.RecordBatch:
        # Arrow's own pool would keep half as much again around buffers that live this long.
        pool = pa.system_memory_pool()
        return pending[0] if len(pending) == 1 else pa.concat_batches(pending, pool)

    pending: list[pa.RecordBatch] = []
    count = size = 0
    for batch in batches:
        pending.append(batch)
        count, size = count + len(batch), size + batch.nbytes
        if count >= FEWEST_CHUNK_ROWS or size >= SMALLEST_CHUNK:
            yield combined()
            pending, count, size = [], 0, 0
    if pending:
        yield combined()


def _in_shared_memory(state: dict[str, Any]) -> Shared:
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(state, protocol=5, buffer_callback=buffers.append)
    # The keys are a view of their column, so some buffers come twice.
    views = [pa.py_buffer(buffer.raw()) for buffer in buffers]
    distinct = {(view.address, view.size): view for view in views}
    padded = (-(-size // 64) * 64 for _, size in distinct)
    *offsets, end = accumulate(padded, initial=0)
    arena, starts = Arena(end), dict(zip(distinct, offsets, strict=True))
    for place, view in distinct.items():
        arena.buffer[starts[place] : starts[place] + view.size] = view
    return Shared(pickled, arena, [(starts[view.address, view.size], view.size) for view in views])


# Arrow arrays that others made, in terms of our own types

_LEAVES = {
    pa.null(): NULL,
    pa.bool_(): types.BOOL,
    pa.float64(): types.FLOAT,
    pa.large_string(): types.STRING,
    pa.large_binary(): types.BYTES,
}


def as_one_array(column: pa.ChunkedArray | pa.Array) -> pa.Array:
    """With 64-bit offsets, since one array then holds a column of any size."""
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    chunks = [_storage(chunk).cast(_large(column.type)) for chunk in chunks]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks or [_empty(column.type)])


def _type_of_array(array: pa.Array, original: pa.DataType) -> Type:
    """`array` is what `as_one_array` made of a column of the `original` type."""
    if isinstance(original, pa.JsonType):
        return types.JSON
    original = _unwrapped(original)
    if pa.types.is_struct(array.type):
        children = zip(array.flatten(), original, strict=True)
        return {field.name: _type_of_array(child, field.type) for child, field in children}
    if pa.types.is_large_list(array.type):
        return [_type_of_array(array.flatten(), original.value_type)]
    if array.type == pa.int64():
        least, most = (end or 0 for end in pc.min_max(array).as_py().values())
        return types.LONG if max(most, -least) > types.EXACT_IN_FLOAT else types.INT
    return _LEAVES.get(array.type) or types.Leaf(str(array.type), array.type)


def _as_python(value: Any, type_: Type) -> Any:
    """What `to_pylist` gave, as the member's codec would have given it."""
    if value is None:
        return None
    if isinstance(type_, dict):
        return {key: _as_python(value[key], item) for key, item in type_.items()}
    if isinstance(type_, list):
        return [_as_python(item, type_[0]) for item in value]
    if isinstance(type_, types.Array):
        return np.array(value, type_.dtype)
    return json.loads(value) if type_ in (NULL, types.JSON) else value


def _empty(arrow: pa.DataType) -> pa.Array:
    return pa.nulls(0, _large(arrow))


def _storage(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _unwrapped(arrow: pa.DataType) -> pa.DataType:
    if isinstance(arrow, pa.BaseExtensionType):
        return arrow.storage_type
    if pa.types.is_map(arrow):  # `datasets` has no feature for a map.
        return pa.list_(pa.struct({"key": arrow.key_type, "value": arrow.item_type}))
    return arrow.value_type if pa.types.is_dictionary(arrow) else arrow


def _large(arrow: pa.DataType) -> pa.DataType:
    arrow = _unwrapped(arrow)
    if pa.types.is_struct(arrow):
        return pa.struct({field.name: _large(field.type) for field in arrow})
    if isinstance(arrow, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return pa.large_list(_large(arrow.value_type))
    if arrow in (pa.string(), pa.string_view()):
        return pa.large_string()
    is_binary = arrow in (pa.binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(arrow)
    return pa.large_binary() if is_binary else arrow


def _stored(array: pa.Array, type_: Type) -> pa.Array:
    arrow = types.arrow_type(type_)
    return pa.nulls(len(array), arrow) if type_ == NULL else array.cast(arrow)


def _media_of(schema: pa.Schema) -> Schema:
    """`datasets` notes its features in the schema of its tables and Parquet files."""
    noted = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = noted.get("info", {}).get("features") or {}

    def type_of_feature(feature: Any, arrow: pa.DataType) -> "Type | None":
        kind = feature.get("_type") if isinstance(feature, Mapping) else None
        if kind == "List" and pa.types.is_list(arrow):
            item = type_of_feature(feature["feature"], arrow.value_type)
            return item and [item]
        is_media = kind in ("Image", "Audio", "Video", "Mesh") and arrow == types.MEDIA_STORAGE
        return Media(str(kind).lower()) if is_media else None

    found = {field.name: type_of_feature(features.get(field.name), field.type) for field in schema}
    return {name: type_ for name, type_ in found.items() if type_}
