"""A side table: columns that `join` adds to samples by key. Its columns are never copied."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._errors import SchemaError
from .._tar.buffers import Ints
from .._tar.keys import KEY, URL
from .._tar.members import name_text
from .encode import encode
from .foreign import as_one_array, as_python, type_of_array
from .lookup import Lookup, as_bytes, normal_keys
from .paths import ABSENT, array_at, paths_in, splits_of, value_at
from .take import take_scattered
from .types import (
    MEDIA_STORAGE,
    NULL,
    Media,
    Schema,
    Type,
    arrow_type,
    describe,
    join,
    type_of,
)

SPELL_ALIKE = (
    "Give the side table a column of strings that are spelled as the samples' keys are, or as the "
    "names of their members, and name it with join_on"
)
# Every look-up visits every chunk of a column, so chunks below both of these sizes are combined.
FEWEST_CHUNK_ROWS, SMALLEST_CHUNK = 1 << 16, 64 << 20
DIGESTED_ROWS = 1 << 20


def key_column(names: Sequence[str], on: str | None, title: str) -> str:
    choices = [on] if on else [KEY, "key"]
    if found := [name for name in choices if name in names]:
        return found[0]
    raise SchemaError(
        f"{title} has no column {' or '.join(map(repr, choices))}; its columns are {list(names)}",
        "Pass join_on, with the column that holds a sample's key or the name of one of its members",
    )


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
        self.table = pa.concat_tables(_in_large_chunks(table))
        known = schema or _media_of(table.schema)
        self.schema = {n: known[n] if n in known else self._type_of(n) for n in table.column_names}
        self._digests: dict[tuple[str, int], str] = {}

    def __deepcopy__(self, memo: object) -> Self:
        return self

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
        return pa.chunked_array(map(normal_keys, chunks), chunks[0].type if chunks else pa.binary())

    @cached_property
    def lookup(self) -> Lookup:
        lookup = Lookup(self.keys)
        for key in lookup.repeated()[:1].to_pylist():
            raise SchemaError(
                f"{self.title} has the key {name_text(key)!r} twice",
                "Keep one row for each key. If keys repeat from shard to shard, pass one side "
                "file for each shard",
            )
        return lookup

    @property
    def has_numbers_as_keys(self) -> bool:
        return bool(pa.types.is_integer(self.table[self.key].type))

    def emptiness(self) -> SchemaError:
        remedy = "Write it again, or leave it out of `join` if it is meant to be"
        return SchemaError(f"{self.title} is empty", remedy)

    def digest(self, wanted: Collection[str] | None = None, step: int = DIGESTED_ROWS) -> str:
        """Of the keys and the wanted columns. It is the same in every process."""
        names = [name for name in self.schema if wanted is None or name in (self.key, *wanted)]
        for name in (name for name in names if (name, step) not in self._digests):
            digest = hashlib.sha256(f"{name} {describe(self.schema[name])}".encode())
            for start in range(0, len(self.table) or 1, step):
                array = as_one_array(self.table[name][start : start + step])
                # What lies under a null is arbitrary, and serializing leaves out what a slice does.
                values = array.drop_null() if array.null_count else array
                digest.update(np.packbits(array.is_valid().to_numpy(zero_copy_only=False)).data)
                digest.update(pa.record_batch([values], [""]).serialize())
            self._digests[name, step] = digest.hexdigest()
        return " ".join([self.key, *(self._digests[name, step] for name in names)])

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
        return encode(values, type_ := type_of(values)), type_

    def values(self, name: str, rows: Ints) -> list[Any]:
        """The plain path of `column`."""
        for column, path in splits_of(name):
            if column in self.schema:
                type_, wholes = self.schema[column], self._taken(column, rows).to_pylist()
                values = (value_at(as_python(whole, type_), path) for whole in wholes)
                return [None if value is ABSENT else value for value in values]
        return [None] * len(rows)

    def _taken(self, column: str, rows: Ints) -> pa.Array:
        return as_one_array(take_scattered(self.table[column], rows))

    def _type_of(self, name: str) -> Type:
        column = self.table[name]
        try:
            arrays = map(as_one_array, column.chunks or [column])
            return reduce(join, (type_of_array(array, column.type) for array in arrays))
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
    """One for each of the join's files that had a part in it. The first is never absent."""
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


def _in_large_chunks(table: pa.Table) -> Iterator[pa.Table]:
    start = stop = size = 0
    for batch in table.to_batches():
        stop, size = stop + len(batch), size + batch.nbytes
        if stop - start >= FEWEST_CHUNK_ROWS or size >= SMALLEST_CHUNK:
            yield table[start:stop].combine_chunks()
            start, size = stop, 0
    yield table[start:].combine_chunks()


def _stored(array: pa.Array, type_: Type) -> pa.Array:
    arrow = arrow_type(type_)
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
        is_media = kind in ("Image", "Audio", "Video", "Mesh") and arrow == MEDIA_STORAGE
        return Media(str(kind).lower()) if is_media else None

    types = {field.name: type_of_feature(features.get(field.name), field.type) for field in schema}
    return {name: type_ for name, type_ in types.items() if type_}
