"""A chunk of samples to an Arrow table. Every selected member arrives exactly, or is reported."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from .._errors import OR_SKIP, SampleError, SchemaError, WebDatasetError
from .._options import LARGEST_MEMBER
from .._tar.buffers import Bytes, Ints, gather
from .._tar.keys import KEY, URL
from .._tar.members import FILE, SPARSE, Members, name_text, names_text
from .._tar.samples import Samples
from .codecs import Codec
from .encode import MISFITS, encode, spread
from .selection import Selection
from .types import (
    BYTES,
    MEDIA_STORAGE,
    NULL,
    Declared,
    Media,
    Schema,
    Type,
    Undecoded,
    accepts,
    arrow_type,
    describe,
    holds,
    join,
    type_of,
    unknown_keys,
    unlabelled,
)

INFER_ALL = "Pass infer_samples='all', or load without streaming, so that the features allow for it"


@dataclass
class Chunk:
    samples: Samples
    data: Bytes
    at: Ints
    """Where in `data` each member lies, of those that the selection needs."""
    size: Ints
    """Each member's size in `data`: after decompression, if it was compressed by itself."""
    problems: dict[int, WebDatasetError] = field(default_factory=dict)
    """Why a member's bytes are not there, by its row."""


@dataclass
class Conversion:
    table: pa.Table
    """One row for each sample, those with a problem included."""
    problems: dict[int, WebDatasetError]
    """The first problem of each sample that has one."""
    unknown: dict[str, tuple[int, SchemaError]]
    """Fields and JSON keys that the schema lacks, each with the first sample that has it."""
    found: Schema
    """Types of the values that may not fit the schema. Those of unknown fields only on request."""


def convert(
    chunk: Chunk,
    urls: pa.StringArray,
    schema: Schema,
    selection: Selection,
    references: Callable[[Members], pa.StringArray],
    type_unknown: bool = False,
) -> Conversion:
    samples = chunk.samples
    builder = _Builder(chunk, selection, references)
    rows_by_column = builder.rows_by_column()
    columns = {}
    for name, rows in rows_by_column.items():
        if name in schema:
            rows, array = builder.column(name, rows, schema[name])
            columns[name] = spread(array, samples.owner[rows], len(samples))
        else:
            builder.report_unknown("field", name, int(rows[0]))
            if type_unknown:
                builder.survey(name, rows)
    if selection.options.missing == "raise":
        builder.report_missing(schema)
    arrays = [
        columns[name] if name in columns else pa.nulls(len(samples), arrow_type(type_))
        for name, type_ in schema.items()
    ]
    arrays += [names_text(samples.keys), urls]
    table = pa.Table.from_arrays(arrays, [*schema, KEY, URL])
    return Conversion(table, builder.problems, builder.unknown, builder.found)


class _Builder:
    def __init__(
        self, chunk: Chunk, selection: Selection, references: Callable[[Members], pa.StringArray]
    ) -> None:
        self.problems: dict[int, WebDatasetError] = {}
        self.unknown: dict[str, tuple[int, SchemaError]] = {}
        self.found: Schema = {}
        self._chunk, self._samples = chunk, chunk.samples
        self._selection, self._references = selection, references

    def rows_by_column(self) -> dict[str, Ints]:
        """Each column's members, at most one a sample. Columns come in order of appearance."""
        samples = self._samples
        feeds: dict[str, list[Ints]] = {}
        for code in np.flatnonzero(np.bincount(samples.field)).tolist():
            if columns := self._selection.columns_of(samples.fields[code]):
                rows = np.flatnonzero(samples.field == code)
                for row in rows[~self._first_in_sample(rows)]:
                    cause = f"the sample has the field {samples.fields[code]!r} twice"
                    self._report(
                        SampleError(cause, f"Rename or drop one of the two, {OR_SKIP}"), row
                    )
                for column in columns:
                    feeds.setdefault(column, []).append(rows)
        joined = {name: np.sort(np.concatenate(rows)) for name, rows in feeds.items()}
        order = sorted(joined, key=lambda name: joined[name][0])
        return {name: joined[name][self._first_in_sample(joined[name])] for name in order}

    def column(self, name: str, rows: Ints, type_: Type) -> tuple[Ints, pa.Array]:
        """The rows that could be read, and their values."""
        is_referenced = self._selection.is_referenced(self._field(rows[0]))
        rows = self._readable(rows, is_referenced)
        codec, *others = self._codecs(name)
        if isinstance(type_, Media):
            return rows, self._media(rows, is_referenced)
        fields = self._selection.fields_of(name)
        gives_bytes = codec.is_opaque or any(map(self._selection.may_stay_bytes, fields))
        if gives_bytes and type_ in (BYTES, Undecoded(), Declared(pa.binary())):
            return rows, self._gather(rows).cast(pa.binary())
        if codec.decode_column and not others and len(rows):
            array = codec.decode_column(self._gather(rows), type_)
            if array is not None:
                return rows, array
        values = self._decode(name, rows)
        found = type_of(list(values.values()))
        self._note_type(name, found)
        if accepts(type_, found):
            with suppress(*MISFITS):
                array = encode(list(values.values()), type_)
                self._report_unknown_keys(name, values, type_, found)
                return np.array(list(values), np.int64), array
        values = {row: v for row, v in values.items() if self._fits(name, row, v, type_)}
        return np.array(list(values), np.int64), encode(list(values.values()), type_)

    def survey(self, name: str, rows: Ints) -> None:
        codec, *others = self._codecs(name)
        if codec.type != NULL and (codec.is_opaque or not others):
            self.found[name] = codec.type
        else:
            self._note_type(name, type_of(list(self._decode(name, self._readable(rows)).values())))

    def report_unknown(self, what: str, name: str, row: int) -> None:
        if name not in self.unknown:
            cause = f"the {what} {name!r} is not in the stream's features, so it has no place"
            error = self._samples.blame(SchemaError(cause, INFER_ALL), row)
            self.unknown[name] = int(self._samples.owner[row]), error

    def report_missing(self, schema: Schema) -> None:
        for name in schema:
            for sample in np.flatnonzero(~self._selection.complete(self._samples, [name])).tolist():
                error = SampleError(
                    f"the sample has no member for the column {name!r}",
                    "Pass missing='null' or missing='skip'",
                    key=self._samples.key(sample),
                )
                self.problems.setdefault(sample, error)

    def _report(self, error: WebDatasetError, row: int) -> None:
        self.problems.setdefault(int(self._samples.owner[row]), self._samples.blame(error, row))

    def _note_type(self, name: str, type_: Type) -> None:
        self.found[name] = join(self.found.get(name, NULL), type_)

    def _first_in_sample(self, rows: Ints) -> Any:
        owners = self._samples.owner[rows]
        return np.append(True, owners[1:] != owners[:-1])

    def _field(self, row: int) -> str:
        return self._samples.fields[int(self._samples.field[row])]

    def _codecs(self, column: str) -> list[Codec]:
        codecs = map(self._selection.codec, self._selection.fields_of(column))
        return list({id(codec): codec for codec in codecs}.values())

    def _readable(self, rows: Ints, is_referenced: bool = False) -> Ints:
        members, limit = self._samples.members, self._selection.size_limit
        bad = members.kind[rows] != FILE
        if not is_referenced:
            bad |= members.size[rows] > limit
        if self._chunk.problems:
            bad |= np.isin(rows, list(self._chunk.problems))
        for row in rows[bad].tolist():
            self._report(self._chunk.problems.get(row) or _unreadable(members, row, limit), row)
        return rows.compress(~bad)

    def _gather(self, rows: Ints) -> pa.LargeBinaryArray:
        return gather(self._chunk.data, self._chunk.at[rows], self._chunk.size[rows])

    def _media(self, rows: Ints, is_referenced: bool) -> pa.StructArray:
        members = self._samples.members
        if is_referenced:
            children = [pa.nulls(len(rows), pa.binary()), self._references(members[rows])]
        else:
            children = [self._gather(rows).cast(pa.binary()), names_text(members.names.take(rows))]
        return pa.StructArray.from_arrays(children, fields=list(MEDIA_STORAGE))

    def _decode(self, name: str, rows: Ints) -> dict[int, Any]:
        chunk, values = self._chunk, {}
        data, codes = chunk.data.data, self._samples.field[rows].tolist()
        decoders = {c: self._selection.codec(self._samples.fields[c]).decode for c in set(codes)}
        ranges = zip(chunk.at[rows].tolist(), chunk.size[rows].tolist(), strict=True)
        for row, code, (at, size) in zip(rows.tolist(), codes, ranges, strict=True):
            try:
                values[row] = decoders[code](data[at : at + size])
            except Exception as error:  # A user's decoder may raise anything.
                remedy = f"Repair the member, pass decoders={{{self._field(row)!r}: 'bytes'}}"
                cause = f"the member cannot be decoded: {type(error).__name__}: {str(error)[:200]}"
                self._report(SampleError(cause, f"{remedy}, {OR_SKIP}"), row)
                if self._selection.may_stay_bytes(self._field(row)):
                    reason = f"member {self._samples.members.name(row)!r}: {cause}"
                    self._note_type(name, Undecoded(reason=reason))
        if len(self._codecs(name)) > 1:
            return {row: unlabelled(value) for row, value in values.items()}
        return values

    def _report_unknown_keys(
        self, name: str, values: dict[int, Any], type_: Type, found: Any
    ) -> None:
        if self._selection.declared is not None:
            return  # The user's `features` select keys, so none is unknown to them.
        pending = set(unknown_keys(type_, found, name))
        for row, value in values.items():
            if not pending:
                return
            for path in unknown_keys(type_, value, name):
                self.report_unknown("key", path, row)
                pending.discard(path)

    def _fits(self, name: str, row: int, value: Any, type_: Type) -> bool:
        remedy = INFER_ALL
        if holds(type_, value):
            try:
                encode([value], type_)
            except MISFITS:
                remedy = f"Pass decoders={{{self._field(row)!r}: 'bytes'}} and decode it yourself"
            else:
                self._report_unknown_keys(name, {row: value}, type_, value)
                return True
        if self._selection.declared is not None:
            remedy = "Give the column a wider type in `features`"
        cause = (
            f"the value {value!r:.80} of type {describe(type_of([value])):.200} does not fit "
            f"the column {name!r} of type {describe(type_):.200}"
        )
        self._report(SchemaError(cause, f"{remedy}; {OR_SKIP}"), row)
        return False


def _unreadable(members: Members, row: int, limit: int) -> SampleError:
    if members.kind[row] == SPARSE:
        return SampleError("sparse members are not read", f"Write the tar without -S, {OR_SKIP}")
    if members.kind[row] != FILE:
        target = name_text(members.links.get(int(members.start[row]), b""))
        cause = f"the link {f'to {target!r} ' if target else ''}leads to no file in this shard"
        return SampleError(cause, f"Write the tar with --dereference, {OR_SKIP}")
    cause = f"the member has {members.size[row]} bytes, more than max_member_size={limit}"
    remedy = "Pass media='reference' if it is an image, a sound or a video"
    if members.size[row] <= LARGEST_MEMBER:
        remedy = "Raise max_member_size, pass media='reference' if it is media"
    return SampleError(cause, f"{remedy}, {OR_SKIP}")
