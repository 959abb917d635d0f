"""Decides which samples of a part pass the filter, and have what `missing="skip"` asks for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from .._columns.chunk import Chunk, Decoder
from .._columns.encode import spread
from .._columns.paths import splits_of
from .._columns.selection import Selection
from .._columns.side import Side
from .._columns.types import JSON, NULL, is_media
from .._errors import OR_SKIP, SchemaError
from .._index.verdicts import Verdict
from .._subset.filter import Filter
from .._tar.buffers import Ints, Mask
from .._tar.keys import KEY
from .._tar.members import names_text
from .inflate import bounded_parts
from .part import Part


class Judge:
    def __init__(self, selection: Selection) -> None:
        self.selection, options = selection, selection.options
        self.filter: Filter | None = options.filters
        self.needs_row = options.join is not None and options.missing == "skip"
        self._lifted = [name for name in selection.required if name in selection.lifts]
        self.joined: dict[str, str] = {}
        """The filter's names that the side table answers, each as it is called there."""
        # A filter may name a column that a narrowed reader does not hand out.
        selection = self._whole = replace(selection, chosen=None)
        entries = {name: self._entry(name) for name in self._lifted}
        for name in self.filter.names if self.filter else ():
            entry, first = self._entry(name), self._first_column(name)
            is_joined = any(column in (selection.side_names or ()) for column, _ in splits_of(name))
            if first in selection.picked or (is_joined and not first):
                self.joined[name] = entry
            elif name != KEY:
                entries[name] = entry
        # `seen` is left unset, so a path is followed in every sample that has no field of its name.
        self.tested = Selection(replace(options, media="embed"), chosen=entries)
        """The members that have to be read."""
        for name in entries:
            if is_media(self.tested.suffix_type(name)):
                raise _cannot_test_media(name)

    @staticmethod
    def of(selection: Selection) -> "Judge | None":
        """None if the names of the members alone decide which samples count."""
        options = selection.options
        skips = options.missing == "skip" and (options.join is not None or selection.lifts)
        return Judge(selection) if options.filters is not None or skips else None

    @property
    def reads_members(self) -> bool:
        return bool(self.tested.alternatives)

    @property
    def reads_side(self) -> bool:
        return bool(self.joined) or self.needs_row

    @property
    def reads_side_alone(self) -> bool:
        """Whether a sample can be judged by its row of the side table, without the shard.

        A filter on `__key__` cannot be, since the row may name a member in place of the key.
        """
        names, side_names = self.filter.names if self.filter else (), self.selection.side_names
        joined = self.selection.joined(list(side_names or ()))
        is_all_joined = (
            set(names) <= self.joined.keys() and set(self.selection.required) <= joined.keys()
        )
        return self.reads_side and is_all_joined

    def verdict(self, part: Part, side: Side | None) -> Verdict:
        parts = bounded_parts(part, self.tested) if len(part) else ()
        return Verdict.join([self.verdict_on(each.chunk, side) for each in parts])

    def _first_column(self, name: str) -> str | None:
        entries = self._whole.entries or {}
        return next((column for column, _ in splits_of(name) if column in entries), None)

    def _entry(self, name: str) -> str:
        """The name, with the column of `columns` that it starts with replaced by its fields."""
        if not (column := self._first_column(name)):
            return name
        fields = (self._whole.entries or {})[column].split(";")
        return ";".join(field.strip() + name[len(column) :] for field in fields)

    def verdict_on(self, chunk: Chunk, side: Side | None) -> Verdict:
        """The compressed members of the chunk must have been inflated already."""
        samples, decoder = chunk.samples, Decoder(chunk, self.tested)
        joined = self.selection.joined(side.names) if side else {}
        own = [name for name in self.selection.required if name not in joined]
        kept = self.selection.complete(samples, own)
        side_rows = side.rows_of(samples) if side and self.reads_side else np.empty(0, np.int64)
        if self.needs_row:
            kept &= side_rows >= 0
        passes = np.ones(len(samples), bool)
        for name in self._lifted:
            passes &= [value is not None for value in _members_values(decoder, name)]
        if self.filter:
            passes &= self._passes(self.filter, decoder, side, side_rows)
        problems = {sample: error for sample, error in decoder.problems.items() if kept[sample]}
        passes[list(problems)] = True
        return Verdict(kept & passes, problems)

    def _passes(self, filter_: Filter, decoder: Decoder, side: Side | None, rows: Ints) -> Mask:
        arrays = {name: self._array(filter_, name, decoder, side, rows) for name in filter_.names}
        if all(array is not None for array in arrays.values()):
            passes = filter_.quick_verdicts(arrays)
            if passes is not None:
                return passes
        columns = {name: self._values(name, decoder, side, rows) for name in filter_.names}
        passes, reasons = filter_.verdicts(columns)
        for sample, reason in reasons.items():
            remedy = f"Compare with a value of the same type, repair the sample, {OR_SKIP}"
            error = SchemaError(reason, remedy, key=decoder.samples.key(sample))
            decoder.problems.setdefault(sample, error)
        return passes

    def _array(
        self, filter_: Filter, name: str, decoder: Decoder, side: Side | None, rows: Ints
    ) -> pa.Array | None:
        """The fast path of `_values`."""
        samples = decoder.samples
        if name == KEY:
            return names_text(samples.keys)
        if side and name in self.joined:
            owners: Ints = np.flatnonzero(rows >= 0)
            array, type_ = side.column(self.joined[name], rows[owners])
        elif quick := filter_.only_compares and decoder.quick_values(name):
            owners, array, type_ = samples.owner[quick.rows], quick.array, quick.type
        else:
            return None
        if is_media(type_):
            raise _cannot_test_media(name)
        is_plain = type_ not in (NULL, JSON) and not isinstance(type_, dict | list)
        return spread(array, owners, len(samples)) if is_plain else None

    def _values(self, name: str, decoder: Decoder, side: Side | None, rows: Ints) -> list[Any]:
        if name == KEY:
            return list(names_text(decoder.samples.keys).to_pylist())
        if side and name in self.joined:
            owners = np.flatnonzero(rows >= 0)
            return _spread(side.values(self.joined[name], rows[owners]), owners, len(rows))
        return _members_values(decoder, name)


def _cannot_test_media(name: str) -> SchemaError:
    remedy = "Filter by what is known of it, or call `filter` on the dataset"
    return SchemaError(f"filters cannot test {name!r}: it is media", remedy)


def _members_values(decoder: Decoder, name: str) -> list[Any]:
    values, samples = decoder.values(name), decoder.samples
    return _spread(list(values.values()), samples.owner[list(values)], len(samples))


def _spread(values: Sequence[Any], samples: Ints, count: int) -> list[Any]:
    by_sample = dict(zip(samples.tolist(), values, strict=True))
    return list(map(by_sample.get, range(count)))
