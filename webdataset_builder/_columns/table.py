"""A chunk of samples to an Arrow table. Every selected member arrives exactly, or is reported."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._errors import OR_SKIP, SchemaError, WebDatasetError
from .._tar.buffers import Ints
from .._tar.keys import KEY, URL
from .._tar.members import Members, names_text
from .._tar.samples import check_field_count
from .chunk import Chunk, Decoder
from .codecs import Codec
from .encode import MISFITS, encode, spread
from .late import LateMedia, pack, unknown_part, with_late
from .selection import Selection
from .side import Match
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
    join_schemas,
    list_of,
    type_of,
    unknown_keys,
    unlabelled,
)

INFER_ALL = "Pass infer_samples='all', or load without streaming, so that the features allow for it"

Unknown = Literal["reported", "typed", "kept"]
"""What the schema lacks is always reported. It can also be typed, or kept as late values."""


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
    matches: Sequence[Match],
    unknown: Unknown,
) -> Conversion:
    builder = _Builder(chunk, schema, selection, references, unknown)
    rows_by_column = builder.rows_by_column()
    for name, rows in rows_by_column.items():
        builder.add(name, rows)
    givers = dict.fromkeys(rows_by_column, "the shard")
    for match in matches:
        title = match.found[0].side.title
        for name in () if match.replaces else givers.keys() & match.columns.keys():
            raise SchemaError(
                f"both {givers[name]} and {title} have a column {name!r}",
                "Rename it in the side table, pass a Join with replace=True, or pass `columns` "
                f"without the shard's field or with another name for it, as in {{'old': {name!r}}}",
                key=chunk.samples.key(0),
            )
        givers |= dict.fromkeys(match.columns, title)
        for name in match.columns:
            builder.join(name, match)
    columns, count = builder.columns, len(chunk.samples)
    arrays = [
        columns[name] if name in columns else pa.nulls(count, arrow_type(type_))
        for name, type_ in schema.items()
    ]
    table = pa.Table.from_arrays(
        [*arrays, names_text(chunk.samples.keys), urls], [*schema, KEY, URL]
    )
    late = {
        name: spread(pa.array([pack(values[n]) for n in sorted(values)]), sorted(values), count)
        for name, values in builder.late.items()
        if values
    }
    return Conversion(with_late(table, late), builder.problems, builder.unknown, builder.found)


def widened(schema: Schema, found: Schema) -> Schema:
    for name, type_ in found.items():
        if isinstance(type_, Undecoded) and schema.get(name) != type_:
            warnings.warn(
                f"The column {name!r} holds bytes, not tensors, because of {type_.reason}. Pass "
                "decoders={'pt': 'bytes'} to accept that, 'txt' for text, or 'pth' to insist on "
                "tensors.",
                stacklevel=2,
            )
    check_field_count(len(schema := join_schemas(schema, found)))
    return schema


class _Builder(Decoder):
    def __init__(
        self,
        chunk: Chunk,
        schema: Schema,
        selection: Selection,
        references: Callable[[Members], pa.StringArray],
        unknown: Unknown,
    ) -> None:
        super().__init__(chunk, selection)
        self.columns: dict[str, pa.Array] = {}
        self.unknown: dict[str, tuple[int, SchemaError]] = {}
        self.found: Schema = {}
        self.late: dict[str, dict[int, Any]] = defaultdict(dict)
        """By column and sample."""
        self._schema, self._references, self._unknown = schema, references, unknown
        self._unknown_parts: dict[int, Any] = {}
        """By row, in the column that is being made."""
        self._joined: set[str] = set()

    def rows_by_column(self) -> dict[str, Ints]:
        """The members that each column could be made of. Columns come in order of appearance."""
        codes: dict[str, list[int]] = {}
        for code in np.flatnonzero(np.bincount(self.samples.field)).tolist():
            for column in self.selection.columns_of(self.samples.fields[code]):
                codes.setdefault(column, []).append(code)
        rows = {name: self.rows_of(of_column) for name, of_column in codes.items()}
        return dict(sorted(rows.items(), key=lambda item: item[1][0]))

    def add(self, name: str, rows: Ints) -> None:
        _, is_lifted, is_gathered = self.selection.feed(name)
        rows = rows if is_gathered else rows[self.opens_sample(rows)]
        if name not in self._schema:
            self._report_unknown("field", name, int(rows[0]))
            if self._unknown == "typed" and is_lifted:
                self._note_type(name, type_of(list(self.values(name).values())))
            elif self._unknown == "typed":
                self._survey(name, rows)
            elif self._unknown == "kept":
                self._keep(name, self._late_field(name, rows))
            return
        make = self._gathered if is_gathered else self._lifted if is_lifted else self._column
        rows, array = make(name, rows, self._schema[name])
        self.columns[name] = spread(array, self.samples.owner[rows], len(self.samples))
        self._keep(name, self._unknown_parts)

    def join(self, name: str, match: Match) -> None:
        """Lays a side's values over those that the column has so far."""
        self._joined.add(name)
        entry, type_ = match.columns[name], self._schema.get(name)
        count = len(self.samples)
        arrays: list[pa.Array] = []
        places = np.arange(count)
        for side, samples, side_rows in match.found:
            array, found = side.column(entry, side_rows)
            self._note_type(name, found)
            rows = self.samples.bounds[samples]
            if type_ is None:
                if array.null_count < len(array):
                    self._report_unknown("joined column", name, int(rows[0]))
                    if self._unknown == "kept":
                        late = zip(rows.tolist(), side.values(entry, side_rows), strict=True)
                        self._keep(name, {row: value for row, value in late if value is not None})
                continue
            if not _is_stored_alike(found, type_):
                values = dict(zip(rows.tolist(), side.values(entry, side_rows), strict=True))
                rows, array = self._encoded(name, values, type_)
            valid = pc.indices_nonzero(array.is_valid()).to_numpy().astype(np.int64)
            places[self.samples.owner[rows[valid]]] = count + sum(map(len, arrays)) + valid
            arrays.append(array)
            for sample in self.samples.owner[rows[valid]].tolist() if self.late[name] else ():
                self.late[name].pop(sample, None)
            self._keep(name, self._unknown_parts)
        if type_ is not None:
            own = self.columns[name] if name in self.columns else pa.nulls(count, arrow_type(type_))
            self.columns[name] = pa.concat_arrays([own, *arrays]).take(places)

    def _keep(self, name: str, by_row: dict[int, Any]) -> None:
        """Empties `by_row` into the column's late values."""
        while by_row:
            row, value = by_row.popitem()
            self.late[name][int(self.samples.owner[row])] = value

    def _late_field(self, field: str, rows: Ints) -> dict[int, Any]:
        codecs, is_referenced = self.selection.codecs, self.selection.is_referenced(field)
        rows, type_ = self.readable(rows, is_referenced), codecs.of(field).type
        if isinstance(type_, Media):
            values = [
                LateMedia(type_.kind, v) for v in self._media(rows, is_referenced).to_pylist()
            ]
            return dict(zip(rows.tolist(), values, strict=True))
        if not codecs.may_stay_bytes(field):
            return {row: unlabelled(value) for row, value in self.decode(rows).items()}
        stored = dict(zip(rows.tolist(), self.contents(rows).to_pylist(), strict=True))
        return stored | Decoder(self.chunk, self.selection).decode(rows)

    def _column(self, name: str, rows: Ints, type_: Type) -> tuple[Ints, pa.Array]:
        """The rows that could be read, and their values."""
        fields = self._fields(name, rows)
        codec, *others = self._codecs(fields)
        is_referenced = self.selection.is_referenced(self.field(rows[0]))
        rows = self.readable(rows, is_referenced)
        if isinstance(type_, Media):
            return rows, self._media(rows, is_referenced)
        gives_bytes = codec.is_opaque or any(map(self.selection.codecs.may_stay_bytes, fields))
        if gives_bytes and type_ in (BYTES, Undecoded(), Declared(pa.binary())):
            return rows, self.contents(rows).cast(pa.binary())
        if codec.decode_column and not others and len(rows):
            array = codec.decode_column(self.contents(rows), type_)
            if array is not None:
                return rows, array
        if codec.decode_split and not others and len(rows):
            array = codec.decode_split(*self.chunk.heads_and_bodies(rows), type_)
            if array is not None:
                return rows, array
        return self._encoded(name, self._decoded_members(name, rows, bool(others)), type_)

    def _lifted(self, name: str, rows: Ints, type_: Type) -> tuple[Ints, pa.Array]:
        quick = self.quick_values(name)
        if quick and quick.type == type_:
            return quick.rows, quick.array
        return self._encoded(name, self.values(name), type_)

    def _gathered(self, name: str, rows: Ints, type_: Type) -> tuple[Ints, pa.Array]:
        assert isinstance(type_, list)
        samples, item = self.samples, type_[0]
        if isinstance(item, Media) and self.selection.declared is None:
            codes = np.unique(samples.field[rows]).tolist()
            others = [c for c in codes if self.selection.codecs.of(samples.fields[c]).type != item]
            for row in rows[np.isin(samples.field[rows], others)].tolist():
                cause = f"the member is no {item.kind}, as the others of the column {name!r} are"
                self.report(SchemaError(cause, f"Narrow the pattern, {OR_SKIP}"), row)
        rows, items = self._column(name, self.in_natural_order(rows), item)
        firsts = np.flatnonzero(self.opens_sample(rows))
        if parts := self._unknown_parts:
            lists = {int(of[0]): list(map(parts.get, of)) for of in np.split(rows, firsts[1:])}
            self._unknown_parts = {row: items for row, items in lists.items() if any(items)}
        offsets = pa.array(np.append(firsts, len(rows)), pa.int32())
        return rows[firsts], pa.ListArray.from_arrays(offsets, items)

    def _encoded(self, name: str, values: dict[int, Any], type_: Type) -> tuple[Ints, pa.Array]:
        found = type_of(list(values.values()))
        self._note_type(name, found)
        if accepts(type_, found):
            with suppress(*MISFITS):
                array = encode(list(values.values()), type_)
                self._report_unknown_keys(name, values, type_, found)
                return np.array(list(values), np.int64), array
        values = {row: v for row, v in values.items() if self._fits(name, row, v, type_)}
        return np.array(list(values), np.int64), encode(list(values.values()), type_)

    def _survey(self, name: str, rows: Ints) -> None:
        codecs = self._codecs(self._fields(name, rows))
        opaque = [codec for codec in codecs if codec.is_opaque]
        if opaque or (len(codecs) == 1 and codecs[0].type != NULL):
            self._note_type(name, (opaque or codecs)[0].type)
        else:
            values = self._decoded_members(name, self.readable(rows), len(codecs) > 1)
            self._note_type(name, type_of(list(values.values())))

    def _report_unknown(self, what: str, name: str, row: int) -> None:
        if name not in self.unknown:
            cause = f"the {what} {name!r} is not in the stream's features, so it has no place"
            error = self.samples.blame(SchemaError(cause, INFER_ALL), row)
            self.unknown[name] = int(self.samples.owner[row]), error

    def _note_type(self, name: str, type_: Type) -> None:
        """`type_` is that of single members, also where the column gathers them."""
        type_ = list_of(type_) if self.selection.feed(name).pattern else type_
        self.found[name] = join(self.found.get(name, NULL), type_)

    def _fields(self, column: str, rows: Ints) -> list[str]:
        if not (feed := self.selection.feed(column)).pattern:
            return list(feed.fields)
        return [self.samples.fields[code] for code in np.unique(self.samples.field[rows]).tolist()]

    def _codecs(self, fields: list[str]) -> list[Codec]:
        return list({id(codec): codec for codec in map(self.selection.codecs.of, fields)}.values())

    def _media(self, rows: Ints, is_referenced: bool) -> pa.StructArray:
        members = self.samples.members
        if is_referenced:
            children = [pa.nulls(len(rows), pa.binary()), self._references(members[rows])]
        else:
            children = [self.contents(rows).cast(pa.binary()), names_text(members.names.take(rows))]
        return pa.StructArray.from_arrays(children, fields=list(MEDIA_STORAGE))

    def _decoded_members(self, name: str, rows: Ints, mixes_codecs: bool) -> dict[int, Any]:
        values = self.decode(rows)
        for row in rows[np.isin(rows, list(self.undecoded))].tolist():
            if self.selection.codecs.may_stay_bytes(self.field(row)):
                reason = f"member {self.samples.members.name(row)!r}: {self.undecoded[row]}"
                self._note_type(name, Undecoded(reason=reason))
        return {row: unlabelled(v) for row, v in values.items()} if mixes_codecs else values

    def _report_unknown_keys(
        self, name: str, values: dict[int, Any], type_: Type, found: Any
    ) -> None:
        if self.selection.declared is not None:
            return  # The user's `features` select keys, so none is unknown to them.
        pending = set(unknown_keys(type_, found, name))
        if pending and self._unknown == "kept":
            parts = {row: unknown_part(type_, value) for row, value in values.items()}
            self._unknown_parts |= {row: part for row, part in parts.items() if part}
        for row, value in values.items():
            if not pending:
                return
            for path in unknown_keys(type_, value, name):
                self._report_unknown("key", path, row)
                pending.discard(path)

    def _fits(self, name: str, row: int, value: Any, type_: Type) -> bool:
        remedy = INFER_ALL
        if holds(type_, value):
            try:
                encode([value], type_)
            except MISFITS:
                remedy = f"Pass decoders={{{self.field(row)!r}: 'bytes'}} and decode it yourself"
                if name in self._joined:
                    remedy = "Give the column one type in all side files"
            else:
                self._report_unknown_keys(name, {row: value}, type_, value)
                return True
        if self.selection.declared is not None:
            remedy = "Give the column a wider type in `features`"
        cause = (
            f"the value {value!r:.80} of type {describe(type_of([value])):.200} does not fit "
            f"the column {name!r} of type {describe(type_):.200}"
        )
        self.report(SchemaError(cause, f"{remedy}; {OR_SKIP}"), row)
        return False


def _is_stored_alike(found: Type, fixed: Type) -> bool:
    is_class = isinstance(fixed, Declared) and bool(fixed.class_names)
    return not is_class and arrow_type(found) == arrow_type(fixed)
