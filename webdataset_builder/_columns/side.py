"""A side table: columns that `join` adds to samples by key."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._errors import SchemaError
from .._tar.buffers import Ints
from .._tar.keys import KEY, URL
from .._tar.members import NO_MEMBERS, name_text
from .._tar.samples import Samples
from .encode import encode
from .foreign import as_one_array, as_python, type_of_array
from .lookup import Lookup, as_bytes
from .paths import ABSENT, array_at, paths_in, splits_of, value_at
from .types import MEDIA_STORAGE, NULL, STRING, Media, Schema, Type, arrow_type, describe, type_of

# img2dataset also lists the downloads that failed, and tells them apart in this column.
STATUS = "status"
SPELL_ALIKE = (
    "Give the side table a column of strings that are spelled as the samples' keys are, or as the "
    "names of their members, and name it with join_on"
)


def key_column(names: Sequence[str], join_on: str | None, title: str) -> str:
    choices = [join_on] if join_on else [KEY, "key"]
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
        join_on: str | None,
        title: str = "the side table",
        schema: Schema | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        """`schema` has the types, if we made the table. `names` also has the columns not read."""
        self.title, names = title, names or table.column_names
        self.key = key_column(names, join_on, title)
        self.names = [name for name in names if name not in (self.key, KEY, URL)]
        """The columns that it can add."""
        if len(set(names)) < len(names):
            raise SchemaError(f"{title} has two columns of one name: {names}", "Rename one")
        if URL in table.column_names:
            table = table.drop_columns(URL)
        if table[self.key].null_count:
            table = table.filter(table[self.key].is_valid())
        self.count = len(table)
        self.serves_one_shard = False
        self._digests: dict[str, str] = {}
        self._arrays: dict[str, pa.Array] = {}
        self.schema: Schema = {}
        media = _media_of(table.schema)
        for name, column in zip(table.column_names, table.columns, strict=True):
            try:
                self._arrays[name] = array = as_one_array(column)
            except (pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
                cause = f"the column {name!r} of {title} cannot be joined: {error}"
                raise SchemaError(cause, "Convert it, or pick the others with `columns`") from None
            type_ = (schema or media).get(name)
            self.schema[name] = type_of_array(array, column.type) if type_ is None else type_
        self._lookup = Lookup(self._keys())
        if len(self._lookup.repeated):
            raise SchemaError(
                f"{title} has the key {name_text(self._lookup.repeated[0].as_py())!r} twice",
                "Keep one row for each key. If keys repeat from shard to shard, pass one side "
                "file for each shard",
            )

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def digest(self, wanted: Collection[str] | None = None) -> str:
        """Of the keys and the wanted columns. It is the same in every process."""
        names = [name for name in self._arrays if wanted is None or name in (self.key, *wanted)]
        for name in set(names) - self._digests.keys():
            array = self._arrays[name]
            # What lies under a null is arbitrary, and serializing leaves out what a slice does.
            values = array.drop_null() if array.null_count else array
            digest = hashlib.sha256(f"{name} {describe(self.schema[name])}".encode())
            digest.update(np.packbits(array.is_valid().to_numpy(zero_copy_only=False)).data)
            digest.update(pa.record_batch([values], [""]).serialize())
            self._digests[name] = digest.hexdigest()
        return " ".join([self.key, *map(self._digests.__getitem__, names)])

    def rows_of(self, samples: Samples) -> Ints:
        """Each sample's row, found by its key or else by a member's name. -1 if it has none."""
        rows = self._lookup.rows_of(samples.keys)
        if (rows < 0).any():
            self._refuse_numbers(samples.keys.filter(rows < 0))
            members = np.flatnonzero((rows < 0)[samples.owner])
            by_name = self._lookup.rows_of(samples.members.names.take(members))
            members, by_name = members[by_name >= 0], by_name[by_name >= 0]
            owners = samples.owner[members]
            rows[owners] = by_name
            for member in members[rows[owners] != by_name][:1]:
                cause = f"{self.title} has rows for two members of the sample"
                raise samples.blame(SchemaError(cause, "Keep one row for each sample"), member)
        return rows

    def has(self, name: str) -> bool:
        """Whether the name is one of the columns that were read, or a path that a row has."""
        if name in self.paths():
            return True
        is_path = any(column in self.names for column, _ in splits_of(name))
        return is_path and any(v is not None for v in self.values(name, np.arange(self.count)))

    def paths(self) -> list[str]:
        read = [name for name in self.names if name in self.schema]
        return [path for name in read for path in paths_in(name, self.schema[name])]

    def as_samples(self, count: int) -> Samples | None:
        """A shard's samples, without their members, if its file has rows for just so many."""
        keys = self._keys()
        if len(keys) != count and self.schema.get(STATUS) == STRING:
            keys = keys.filter(pc.equal(self._arrays[STATUS], "success"))
        if not self.serves_one_shard or len(keys) != count:
            return None
        return Samples(NO_MEMBERS, np.empty(0, np.int32), [], keys, np.zeros(count + 1, np.int64))

    def matches(self, samples: Samples) -> bool:
        """Whether any of the samples has a row. One of the first few usually does."""
        return any((self.rows_of(some) >= 0).any() for some in (samples[:8], samples))

    def require_match(self, samples: Samples) -> None:
        """`samples` are all those of a shard. If none has a row, its file may be another's."""
        if self.serves_one_shard and self.count and len(samples) and not self.matches(samples):
            raise self.mismatch(samples.key(0))

    def column(self, name: str, rows: Ints) -> tuple[pa.Array, Type]:
        """Some rows of a column, or of a path into one, with their type."""
        for column, path in splits_of(name):
            if column in self._arrays:
                found = array_at(self._arrays[column].take(rows), self.schema[column], path)
                if found:
                    return _stored(*found), found[1]
                break
        values = self.values(name, rows)
        return encode(values, type_ := type_of(values)), type_

    def values(self, name: str, rows: Ints) -> list[Any]:
        """The plain path of `column`."""
        for column, path in splits_of(name):
            if column in self._arrays:
                type_, wholes = self.schema[column], self._arrays[column].take(rows).to_pylist()
                values = (value_at(as_python(whole, type_), path) for whole in wholes)
                return [None if value is ABSENT else value for value in values]
        return [None] * len(rows)

    def refuse_clash(self, columns: Collection[str], samples: Samples) -> None:
        for name in self.names:
            if name in columns:
                raise SchemaError(
                    f"both the shard and {self.title} have a column {name!r}",
                    "Rename it in the side table, or pass `columns` without the shard's field or "
                    f"with another name for it, as in {{'old': {name!r}}}",
                    key=samples.key(0),
                )

    def mismatch(self, sample_key: str) -> SchemaError:
        example = self._arrays[self.key][0].as_py()
        return SchemaError(
            f"no key of {self.title} matches a sample: its column {self.key!r} holds {example!r}, "
            f"and a sample's key is {sample_key!r}",
            f"{SPELL_ALIKE}. Side files that are not named after their shards must come in order",
        )

    def _keys(self) -> pa.LargeBinaryArray:
        keys = self._arrays[self.key]
        found = as_bytes(keys) if len(keys) else pa.array([], pa.large_binary())
        if found is None:
            cause = f"the column {self.key!r} of {self.title} holds {keys[0].as_py()!r:.80}"
            raise SchemaError(f"{cause}, which is no key", SPELL_ALIKE)
        return found

    def _refuse_numbers(self, unmatched: pa.LargeBinaryArray) -> None:
        """Integers match "100000" but not "099999", so a join would lose some rows unnoticed."""
        if pa.types.is_integer(self._arrays[self.key].type):
            numbers = pc.replace_substring_regex(unmatched, r"^0+([0-9]+)$", r"\1")
            for row in np.flatnonzero(self._lookup.rows_of(numbers) >= 0)[:1]:
                raise SchemaError(
                    f"the column {self.key!r} of {self.title} holds the number "
                    f"{int(numbers[row].as_py())}, which never matches the key "
                    f"{name_text(unmatched[row].as_py())!r}",
                    SPELL_ALIKE,
                )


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
