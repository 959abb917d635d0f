"""Rows to samples, in two passes.

The first pass encodes each value and puts it in a spill. Only when every split has been seen are
the fields known, since a late value can change its column's suffix, and with them the sizes.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.codecs import AS_JSON, ENCODINGS
from .._columns.types import NULL, Media, Schema
from .._errors import SampleError, SchemaError, WebDatasetError
from .._media.files import suffix_of
from .._tar.buffers import ranges_of
from .._tar.keys import KEY, URL, field_fault, key_fault
from .._tar.members import Members
from .._tar.packing import Contents
from .._tar.samples import MAX_FIELDS, Samples
from .column import Column, media_kind
from .folder import Split, size_in_tar
from .spill import Spill
from .values import OVERHEAD, Intake, ReadFile

BATCH_SIZE = 4 << 20
NUMBER_THEM = f"or remove the column {KEY!r} to have the samples numbered"
# A sample needs a member. A bare row, whose values are all None, gets a null in a JSON column, and
# this column is added if there is no other.
PLACEHOLDER = "none.json"

# The webdataset library adds the last to the samples of a local shard.
_NO_COLUMNS = (KEY, URL, "__local_path__")
_ENCODINGS = {encoding.suffix.encode(): encoding for encoding in ENCODINGS}


class Rows(NamedTuple):
    """The rows of a split."""

    rows: Iterable[Mapping[str, Any]]
    declared: Schema
    """The types that are known before any row is read."""
    read_file: ReadFile
    """Gives the bytes of media that have only a path."""
    shown_sound: Callable[[Any], Any]
    """Gives a decoded sound as a dict: of "bytes" and "path", or of "array" and "sampling_rate"."""


def encode_rows(
    splits: Mapping[str, Rows], scratch: Path
) -> tuple[dict[str, Split], dict[str, Column]]:
    """The samples by split, and the columns by field."""
    encoder, spills = _Encoder(), {name: Spill(scratch) for name in splits}
    for name, rows in splits.items():
        for table in encoder.tables(rows):
            spills[name].add(table)
    columns = encoder.finish()
    return {name: encoder.split(spill) for name, spill in spills.items()}, columns


class _Encoder:
    def __init__(self) -> None:
        self._columns: dict[str, Column] = {}
        self._bare_rows: set[frozenset[str]] = set()
        """For the rows that have no value but NaNs, the columns that hold those."""
        self._null_holder: Column | None = None
        """The JSON column in which bare rows get their member."""

    def tables(self, split: Rows) -> Iterator[pa.Table]:
        rows, declared, read_file, shown_sound = split
        expected = {name: self._column(name).expected(type_) for name, type_ in declared.items()}
        for name, type_ in expected.items():
            self._columns[name].declare(type_)
        return starmap(self._encoded, self._batches(rows, expected, Intake(read_file, shown_sound)))

    def finish(self) -> dict[str, Column]:
        """Ends the first pass, and gives the columns by field."""
        for column in self._columns.values():
            column.settle()
        with_nan = {name for name, column in self._columns.items() if column.has_nan}
        if any(map(with_nan.isdisjoint, self._bare_rows)):
            holders = (column for column in self._columns.values() if column.encoding is AS_JSON)
            self._null_holder = next(holders, None) or self._column(PLACEHOLDER)
        by_field: dict[str, Column] = {}
        for column in self._columns.values():
            # The webdataset library lower-cases fields, and so do some file systems.
            field = column.field.lower()
            if (other := by_field.setdefault(field, column)) is not column:
                both = f"the columns {other.name!r} and {column.name!r}"
                raise SchemaError(f"{both} would both be read as the field {field!r}", "Rename one")
        return {column.field: column for column in by_field.values()}

    def split(self, spill: Spill) -> Split:
        size = sum(size_in_tar(self._samples(table)[0]) for table in spill)
        return Split(sum(map(len, spill)), size, self._contents(spill))

    def _contents(self, spill: Spill) -> Iterator[Contents]:
        for table in spill.drain():
            samples, columns = self._samples(table)
            yield Contents(samples, np.concatenate([ranges_of(array)[0] for array in columns]))

    def _column(self, name: Any) -> Column:
        if name not in self._columns:
            if fault := field_fault(name) if isinstance(name, str) else "is not a string":
                raise SchemaError(f"the column name {name!r:.200} {fault}", "Rename the column")
            if len(self._columns) >= MAX_FIELDS:
                cause = f"the column {name!r} is past the limit of {MAX_FIELDS} columns"
                raise SchemaError(cause, "Gather columns in a dict or a list")
            self._columns[name] = Column(name)
        return self._columns[name]

    def _batches(
        self, rows: Iterable[Mapping[str, Any]], expected: Schema, intake: Intake
    ) -> Iterator[tuple[list[str], dict[str, dict[int, Any]]]]:
        """Keys, and each column's values by their place in the batch. None is left out."""
        keys: list[str] = []
        values: dict[str, dict[int, Any]] = {}
        are_keyed = False
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise TypeError(f"row {number} is of type {type(row).__name__}, and not a dict")
            are_keyed = KEY in row if number == 0 else are_keyed
            key = _key_of(row, number, are_keyed)
            for name, value in row.items():
                if name in _NO_COLUMNS:
                    continue
                column = self._columns.get(name) or self._column(name)
                if value is not None:
                    value = _taken_in(value, column, expected, intake, key)
                if value is not None:
                    values.setdefault(name, {})[len(keys)] = value
            keys.append(key)
            # A table has room for every column in every row.
            intake.size += OVERHEAD + 16 * len(self._columns)
            if intake.size >= BATCH_SIZE:
                yield keys, values
                keys, values, intake.size = [], {}, 0
        if keys:
            yield keys, values

    def _encoded(self, keys: list[str], values: dict[str, dict[int, Any]]) -> pa.Table:
        """The keys and each column's members. Metadata tell their encoding and the NaNs' places."""
        fields, arrays = [pa.field(KEY, pa.large_binary())], [pa.array(keys, pa.large_binary())]
        nans: dict[str, set[int]] = {}
        for name, by_place in values.items():
            column = self._columns[name]
            nans[name] = {n for n, v in by_place.items() if type(v) is float and math.isnan(v)}
            column.has_nan |= bool(nans[name])
            for place in nans[name]:
                del by_place[place]
            arrays.append(column.members(list(map(by_place.get, range(len(keys)))), keys))
            facts = {"suffix": column.encoding.suffix, "nans": json.dumps(list(nans[name]))}
            fields.append(pa.field(name, pa.large_binary(), metadata=facts))
        for place in set(range(len(keys))).difference(*values.values()):
            self._bare_rows.add(frozenset(name for name in nans if place in nans[name]))
        return pa.Table.from_arrays(arrays, schema=pa.schema(fields))

    def _samples(self, table: pa.Table) -> tuple[Samples, list[pa.LargeBinaryArray]]:
        """The samples, and the arrays whose bytes, joined, the members' offsets point into."""
        keys = table[KEY].chunk(0)
        arrays = {}
        for field, chunks in zip(table.schema, table.columns, strict=True):
            if field.name != KEY:
                column, encoding = self._columns[field.name], _ENCODINGS[field.metadata[b"suffix"]]
                nans = np.zeros(len(keys), bool)
                nans[json.loads(field.metadata[b"nans"])] = True
                arrays[column] = column.finished(chunks.chunk(0), encoding, nans, keys)
        if holder := self._null_holder:
            members = arrays.get(holder, pa.nulls(len(keys), pa.large_binary()))
            is_bare = ~np.any([_is_valid(array) for array in (members, *arrays.values())], axis=0)
            arrays[holder] = pc.if_else(is_bare, _binary(b"null"), members)
        columns = [column for column in self._columns.values() if column in arrays]
        ordered = [arrays[column] for column in columns]
        return _side_by_side(keys, [column.field for column in columns], ordered), ordered


def _key_of(row: Mapping[str, Any], number: int, are_keyed: bool) -> str:
    if (KEY in row) != are_keyed:
        cause = f"only one of the rows 0 and {number} has a {KEY!r}"
        raise SampleError(cause, f"Give every row a key, {NUMBER_THEM}")
    if not are_keyed:
        return f"{number:09d}"
    key = row[KEY]
    if fault := key_fault(key) if isinstance(key, str) else "is not a string":
        cause = f"the key {key!r:.200} of row {number} {fault}"
        raise SampleError(cause, f"Change the key, {NUMBER_THEM}", key=f"{key!s:.200}")
    return str.__str__(key)


def _taken_in(value: Any, column: Column, expected: Schema, intake: Intake, key: str) -> Any:
    # Bytes under a name such as "jpg" are the file itself, as in webdataset's writer.
    if type(value) is bytes and column.media_kind and suffix_of(value, column.media_kind):
        return intake.file(value, column.media_kind)
    type_ = expected.get(column.name, NULL)
    # A path in a column such as `json` may come from a stranger's shard, and is never opened.
    if type_ is NULL and not column.has_own_format and (kind := _kind_of_path(value)):
        type_ = Media(kind)
    try:
        return intake.value(value, type_)
    except WebDatasetError:
        raise
    except (ValueError, OverflowError) as error:
        cause = f"the value of {column.name!r} cannot be written: {error}"
        remedy = "Convert the value, for example to text, or remove the column"
        raise SampleError(cause, remedy, key=key) from None


def _kind_of_path(value: Any) -> str | None:
    """Knows a media file that `datasets` has not decoded, and holds only the path of."""
    is_path = type(value) is dict and value.keys() == {"bytes", "path"} and value["bytes"] is None
    return media_kind(str(value["path"])) if is_path else None


def _side_by_side(
    keys: pa.LargeBinaryArray, fields: list[str], arrays: list[pa.LargeBinaryArray]
) -> Samples:
    """A sample for each key, with a member for each array that is not null in its row."""
    ranges = list(map(ranges_of, arrays))
    bases = np.cumsum([0, *(len(data) for data, _, _ in ranges[:-1])])
    starts = np.stack([start for _, start, _ in ranges], 1)
    ends = np.stack([end for _, _, end in ranges], 1)
    is_present = np.stack(list(map(_is_valid, arrays)), 1)
    owner, field = is_present.nonzero()
    suffixes = pa.array(fields, pa.large_binary()).take(field)
    names = pc.binary_join_element_wise(keys.take(owner), suffixes, _binary(b"."))
    members = Members.of_files(names, (starts + bases)[is_present], (ends - starts)[is_present])
    return Samples(members, field, fields, keys, np.append(0, is_present.sum(1).cumsum()))


def _is_valid(array: pa.Array) -> Any:
    return array.is_valid().to_numpy(zero_copy_only=False)


def _binary(value: bytes) -> pa.Scalar:
    return pa.scalar(value, pa.large_binary())
