"""A chunk of samples with their bytes, and the values of its members."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._errors import OR_SKIP, SampleError, WebDatasetError
from .._options import LARGEST_MEMBER
from .._tar.buffers import Bytes, Ints, Mask, gather, ranges_of
from .._tar.members import FILE, SPARSE, Members, name_text
from .._tar.samples import Samples
from .codecs import REMEMBERED_FIELDS
from .encode import spread
from .selection import ABSENT, Lift, Selection, array_at, value_at
from .types import Type, type_of, unlabelled

# The type that a fast path is tried with comes from this many of the members.
PROBED_MEMBERS = 16
# A member's first bytes are its head. NumPy writes a header of this size for any ordinary array.
HEAD = 128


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
    heads: Ints | None = None
    """Where each member's head lies, if some were read apart so that their bodies would join."""
    values: dict[int, Any] = field(default_factory=dict)
    """The members that have been decoded already, by row."""

    def __getitem__(self, samples: slice) -> "Chunk":
        start, stop = self.samples.bounds[[samples.start, samples.stop]].tolist()
        chunk = self._with(self.samples[samples], slice(start, stop))
        chunk.problems, chunk.values = (
            {row - start: item for row, item in by_row.items() if start <= row < stop}
            for by_row in (self.problems, self.values)
        )
        return chunk

    def where(self, kept: Mask) -> "Chunk":
        return self._with(self.samples.where(kept), kept[self.samples.owner])

    def _with(self, samples: Samples, rows: slice | Mask) -> "Chunk":
        heads = None if self.heads is None else self.heads[rows]
        return Chunk(samples, self.data, self.at[rows], self.size[rows], heads=heads)

    def heads_and_bodies(self, rows: Ints) -> tuple[pa.LargeBinaryArray, pa.LargeBinaryArray]:
        at, size, head = self.at[rows], self.size[rows], self.size[rows].clip(None, HEAD)
        heads = at if self.heads is None else self.heads[rows]
        return gather(self.data, heads, head), gather(self.data, at + head, size - head)

    def places(self, rows: Ints) -> tuple[Bytes, Ints]:
        """A buffer in which each of these members lies in one piece, and where."""
        if self.heads is None or np.array_equal(self.heads[rows], self.at[rows]):
            return self.data, self.at[rows]
        nothing = pa.scalar(b"", pa.large_binary())
        return ranges_of(pc.binary_join_element_wise(*self.heads_and_bodies(rows), nothing))[:2]

    @staticmethod
    def without_bytes(samples: Samples) -> "Chunk":
        return Chunk(samples, np.empty(0, np.uint8), samples.members.offset, samples.members.size)


class Typed(NamedTuple):
    """The values of some members, from a fast path."""

    rows: Ints
    array: pa.Array
    type: Type


class Decoder:
    """A row is a member's number in the chunk."""

    def __init__(self, chunk: Chunk, selection: Selection) -> None:
        self.chunk, self.samples, self.selection = chunk, chunk.samples, selection
        self.problems: dict[int, WebDatasetError] = {}
        """The first problem of each sample that has one."""
        self.undecoded: dict[int, str] = {}
        """Why a member could not be decoded, by its row."""
        self.decoded: dict[str, dict[int, Any]] = {}
        """The values that `values` has decoded, by field and row."""
        self._parsed: dict[str, Typed | None] = {}

    def report(self, error: WebDatasetError, row: int) -> None:
        self.problems.setdefault(int(self.samples.owner[row]), self.samples.blame(error, row))

    def field(self, row: int) -> str:
        return self.samples.fields[int(self.samples.field[row])]

    def rows_of(self, codes: list[int]) -> Ints:
        """The members of these fields. A sample that has a field twice is reported."""
        samples = self.samples
        if len(codes) == 1:
            rows = np.flatnonzero(samples.field == codes[0])
            is_first = self.opens_sample(rows)
        else:
            rows = np.flatnonzero(np.isin(samples.field, codes))
            pairs = samples.owner[rows] * len(samples.fields) + samples.field[rows]
            is_first = np.zeros(len(rows), bool)
            is_first[np.unique(pairs, return_index=True)[1]] = True
        for row in rows[~is_first].tolist():
            cause = f"the sample has the field {self.field(row)!r} twice"
            self.report(SampleError(cause, f"Rename or drop one of the two, {OR_SKIP}"), row)
        return rows.compress(is_first)

    def opens_sample(self, rows: Ints) -> Any:
        """Which of these rows, which ascend, is the first of its sample."""
        owners, opens = self.samples.owner[rows], np.ones(len(rows), bool)
        opens[1:] = owners[1:] != owners[:-1]
        return opens

    def in_natural_order(self, rows: Ints) -> Ints:
        """By sample, and within a sample by field."""
        samples, codes = self.samples, np.unique(self.samples.field[rows]).tolist()
        rank = np.zeros(len(samples.fields), np.int64)
        rank[sorted(codes, key=lambda code: _natural(samples.fields[code]))] = range(len(codes))
        ordered: Ints = rows[np.lexsort((rank[samples.field[rows]], samples.owner[rows]))]
        return ordered

    def readable(self, rows: Ints, is_referenced: bool = False) -> Ints:
        members, limit = self.samples.members, self.selection.codecs.size_limit
        bad = members.kind[rows] != FILE
        if not is_referenced:
            bad |= members.size[rows] > limit
        if self.chunk.problems:
            bad |= np.isin(rows, list(self.chunk.problems))
        for row in rows[bad].tolist():
            self.report(self.chunk.problems.get(row) or _unreadable(members, row, limit), row)
        return rows.compress(~bad)

    def contents(self, rows: Ints) -> pa.LargeBinaryArray:
        return gather(*self.chunk.places(rows), self.chunk.size[rows])

    def decode(self, rows: Ints) -> dict[int, Any]:
        (buffer, places), known, values = self.chunk.places(rows), self.chunk.values, {}
        data, codes = buffer.data, self.samples.field[rows].tolist()
        decoders = {c: self.selection.codecs.of(self.samples.fields[c]).decode for c in set(codes)}
        ranges = zip(places.tolist(), self.chunk.size[rows].tolist(), strict=True)
        for row, code, (at, size) in zip(rows.tolist(), codes, ranges, strict=True):
            try:
                values[row] = known[row] if row in known else decoders[code](data[at : at + size])
            except Exception as error:  # A user's decoder may raise anything.
                remedy = f"Repair the member, pass decoders={{{self.field(row)!r}: 'bytes'}}"
                cause = f"the member cannot be decoded: {type(error).__name__}: {str(error)[:200]}"
                self.report(SampleError(cause, f"{remedy}, {OR_SKIP}"), row)
                self.undecoded[row] = cause
        return values

    def values(self, column: str) -> dict[int, Any]:
        """A column's values by row, one for each sample.

        Among alternatives, any value wins over null, and then a field wins over a path.
        """
        if self.selection.feed(column).pattern:
            return self._lists(column)
        lifts, owner = self._lifts(column), self.samples.owner.tolist()
        found = [
            (bool(path), row, value)
            for field, path in lifts
            for row, whole in self._values_of(field).items()
            if (value := value_at(whole, path)) is not ABSENT
        ]
        if len(lifts) < 2:
            return {row: value for _, row, value in found}
        found.sort(key=lambda each: (each[2] is None, each[0], 0 if each[0] else each[1]))
        best = {owner[row]: (row, unlabelled(value)) for _, row, value in reversed(found)}
        return dict(best[sample] for sample in sorted(best))

    def quick_values(self, column: str) -> Typed | None:
        """The fast path of `values`. Integers that stand among floats come as floats."""
        lifts = self._lifts(column)
        if len(lifts) != 1 or self.selection.feed(column).pattern:
            return None
        [(field, path)] = lifts
        if field not in self._parsed:
            self._parsed[field] = self._parse(field)
        whole = self._parsed[field]
        found = whole and array_at(whole.array, whole.type, path)
        return Typed(whole.rows, *found) if whole and found else None

    def by_sample(self, column: str) -> list[Any]:
        """`values`, with one for each sample."""
        values: list[Any] = [None] * len(self.samples)
        found = self.values(column)
        for sample, value in zip(
            self.samples.owner[list(found)].tolist(), found.values(), strict=True
        ):
            values[sample] = value
        return values

    def has_value(self, column: str) -> Mask:
        """The samples in which a lifted column is not null."""
        if quick := self.quick_values(column):
            array = spread(quick.array, self.samples.owner[quick.rows], len(self.samples))
            return np.array(array.is_valid())
        return np.array([value is not None for value in self.by_sample(column)], bool)

    def _lists(self, column: str) -> dict[int, Any]:
        rows = np.flatnonzero(self.selection.members_of(self.samples, column))
        values = self.decode(self.in_natural_order(self.readable(rows)))
        groups = (list(group) for _, group in groupby(values, self.samples.owner.__getitem__))
        return {group[0]: [values[row] for row in group] for group in groups}

    def _lifts(self, column: str) -> list[Lift]:
        feed = self.selection.feed(column)
        lifts = *(Lift(field, ()) for field in feed.fields), *feed.lifts
        return [lift for lift in lifts if lift.field in self.samples.fields]

    def _members_of(self, field: str) -> Ints:
        return self.readable(self.rows_of([self.samples.fields.index(field)]))

    def _values_of(self, field: str) -> dict[int, Any]:
        if field not in self.decoded:
            self.decoded[field] = self.decode(self._members_of(field))
        return self.decoded[field]

    def _parse(self, field: str) -> Typed | None:
        decode_column, rows = self.selection.codecs.of(field).decode_column, self._members_of(field)
        if not (decode_column and len(rows)):
            return None
        type_ = type_of(list(self.decode(rows[:: -(-len(rows) // PROBED_MEMBERS)]).values()))
        array = decode_column(self.contents(rows), type_)
        return None if array is None else Typed(rows, array, type_)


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


@lru_cache(REMEMBERED_FIELDS)
def _natural(field: str) -> tuple[list[Any], str]:
    """A key that sorts runs of digits as numbers: 2 before 10."""
    runs = enumerate(re.split("([0-9]+)", field))
    return [(len(run.lstrip("0")), run.lstrip("0")) if n % 2 else run for n, run in runs], field
