"""The side data of one shard while it is read, and the rows that it has for the shard's samples."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.chunk import Decoder
from .._columns.lookup import Lookup, normal_keys
from .._columns.selection import starts_of
from .._columns.side import SPELL_ALIKE, Match, Rows, Side
from .._columns.types import STRING, Digits
from .._errors import OR_SKIP, SchemaError
from .._tar.buffers import Ints, Mask
from .._tar.members import NO_MEMBERS, name_text
from .._tar.samples import Samples
from .side_files import SEVERAL_JOINS, InFiles, SideData, SideFiles, Wanted

# img2dataset also lists the downloads that failed, and tells them apart in this column.
STATUS = "status"


@dataclass(frozen=True)
class JoinPlan:
    key: str | None
    """The sample's value to match. None stands for its key, or the name of one of its members."""
    offered: Mapping[str, str]
    """The names by which the side's columns are known, each with its name in the side."""
    columns: Mapping[str, str]
    """The columns that it feeds, each with the side's column, or a path into one."""
    takes_late: bool
    """Whether a column that only later files have is added too."""
    replaces: bool
    read: Wanted = None

    def narrowed(self, names: Collection[str]) -> "JoinPlan":
        columns = {name: entry for name, entry in self.columns.items() if name in names}
        return replace(self, columns=columns, takes_late=False)

    def reading(self, tested: Collection[str]) -> "JoinPlan":
        """Reads only what a verdict needs."""
        needed = [*tested, STATUS, *(self.columns.values() if self.replaces else ())]
        return replace(self, read=frozenset(starts_of(needed)))


class Sides:
    def __init__(self, joins: Sequence[JoinPlan], data: Sequence[SideData]) -> None:
        self.joins, self.data = joins, data
        self._firsts: list[Side] | None = None

    @property
    def firsts(self) -> list[Side]:
        """For each join, the table that the shard's rows are expected in."""
        self._firsts = self._firsts or [
            data if isinstance(data, Side) else data.first(join.read)
            for join, data in zip(self.joins, self.data, strict=True)
        ]
        return self._firsts

    def matches(self, decoder: Decoder) -> list[Match]:
        """The decoder must be able to give the values that the joins match."""
        matches = []
        for join, data, first in zip(self.joins, self.data, self.firsts, strict=True):
            asked = _Asked(decoder.samples, _texts_of(decoder, join.key) if join.key else None)
            found = list(_found(join, data, first, asked))
            names = (name for each in found for name in each.side.names if join.takes_late)
            late = {name: name for name in names if name not in join.offered}
            matches.append(Match(found, {**join.columns, **late}, join.replaces))
        return matches

    def unmatched(
        self, samples: Samples, so_far: Mapping[int, SchemaError] | None = None
    ) -> dict[int, SchemaError]:
        """An error for each join whose file has the shard's name, but a row for no sample.

        `so_far` is the result for the shard's earlier samples. Only its joins are tried again.
        """
        errors = {}
        for number in range(len(self.joins)) if so_far is None else so_far:
            join, data = self.joins[number], self.data[number]
            is_meant = isinstance(data, InFiles) and data.is_namesake and data.holds_all
            if not is_meant or join.key or not len(samples):
                continue
            first = self.firsts[number]
            # One of the first few samples usually has a row.
            tries = (_found(join, data, first, _Asked(some)) for some in (samples[:8], samples))
            if not any(len(each.rows) for found in tries for each in found):
                errors[number] = mismatch(first, samples.key(0))
        return errors

    def require_match(self, samples: Samples) -> None:
        """`samples` are all those of the shard."""
        for error in self.unmatched(samples).values():
            raise error

    def stamps(self) -> list[object]:
        """For each join, a value that changes when its data does."""
        return [data.digest() if isinstance(data, Side) else data.files.stamp for data in self.data]

    def as_samples(self, count: int) -> Samples | None:
        """The keys of the shard's own side file as samples without members, if they are `count`."""
        [data] = self.data
        if not (isinstance(data, InFiles) and data.holds_all):
            return None
        [side] = self.firsts
        keys = side.keys.cast(pa.large_binary()).combine_chunks()
        if len(keys) != count and side.schema.get(STATUS) == STRING:
            keys = keys.filter(pc.equal(side.table[STATUS].combine_chunks(), "success"))
        if len(keys) != count:
            return None
        return Samples(NO_MEMBERS, np.empty(0, np.int32), [], keys, np.zeros(count + 1, np.int64))


def mismatch(side: Side, asked: object, name: str | None = None) -> SchemaError:
    return SchemaError(
        f"no key of {side.title} matches a sample: its column {side.key!r} holds "
        f"{side.table[side.key][0].as_py()!r}, and a sample's {name or 'key'} is {asked!r}",
        SPELL_ALIKE,
    )


class _Asked:
    """What the samples of a chunk are looked up by: their keys, or else a value of each."""

    def __init__(self, samples: Samples, values: pa.LargeBinaryArray | None = None) -> None:
        self.samples, self._is_by_key = samples, values is None
        self._texts = normal_keys(samples.keys if values is None else values)

    def rows_in(self, lookup: Lookup, title: str) -> Ints:
        """Each sample's row, or -1. A sample without one by its key is tried by its members."""
        samples, rows = self.samples, lookup.rows_of(self._texts)
        if self._is_by_key and (rows < 0).any():
            members, names = self._members(rows < 0)
            by_name = lookup.rows_of(names)
            members, by_name = members[by_name >= 0], by_name[by_name >= 0]
            owners = samples.owner[members]
            rows[owners] = by_name
            for member in members[rows[owners] != by_name][:1]:
                cause = f"{title} has rows for two members of the sample"
                raise samples.blame(SchemaError(cause, "Keep one row for each sample"), member)
        return rows

    def refuse_near_misses(self, lookup: Lookup, rows: Ints, title: str, first: Side) -> None:
        """A key that the side spells a little differently would lose its row unnoticed."""
        texts = self._texts.filter(rows < 0).drop_null()
        if self._is_by_key:
            texts = pa.concat_arrays([texts, self._members(rows < 0)[1]])
        # A column of integers, or a spreadsheet, has no leading zeros.
        numbers = pc.replace_substring_regex(texts, r"^0+([0-9]+)$", r"\1")
        near = np.maximum(lookup.rows_near(texts), lookup.rows_of(numbers))
        # A row that one sample has by its key is meant for no other.
        is_miss = (near >= 0) & ~(self._is_by_key & np.isin(near, rows))
        for number in np.flatnonzero(is_miss)[:1]:
            key = name_text(lookup.take(near[[number]])[0].as_py())
            shown = f"the number {key}" if first.has_numbers_as_keys else repr(key)
            raise SchemaError(
                f"{title} holds {shown}, which never matches the key "
                f"{name_text(texts[number].as_py())!r}",
                f"{SPELL_ALIKE}. If these are different samples, give each a row",
            )

    def _members(self, chosen: Mask) -> tuple[Ints, pa.LargeBinaryArray]:
        members = np.flatnonzero(chosen[self.samples.owner])
        return members, normal_keys(self.samples.members.names.take(members))


def _texts_of(decoder: Decoder, name: str) -> pa.LargeBinaryArray:
    """Each sample's value as a key: text as it is, and an integer as its digits."""
    texts = decoder.by_sample(name)
    for sample, value in enumerate(texts):
        if isinstance(value, str):
            texts[sample] = value.encode(errors="backslashreplace")
        elif isinstance(value, int) and not isinstance(value, bool):
            texts[sample] = (value.text if isinstance(value, Digits) else str(value)).encode()
        elif value is not None and not isinstance(value, bytes):
            cause, texts[sample] = f"{name} = {value!r:.80} is no key to join by", None
            remedy = f"Join by text or an integer, repair the sample, {OR_SKIP}"
            error = SchemaError(cause, remedy, key=decoder.samples.key(sample))
            decoder.problems.setdefault(sample, error)
    return pa.array(texts, pa.large_binary())


def _found(join: JoinPlan, data: SideData, first: Side, asked: _Asked) -> Iterator[Rows]:
    """The rows in `first`, and then those in the other files of the join."""
    files, own = (data.files, data.own) if isinstance(data, InFiles) else (None, None)
    is_first_searched = not files or own or len(files.urls) == 1
    rows = np.full(len(asked.samples), -1)
    if is_first_searched:
        if files and len(rows) and not len(first.table):
            raise first.emptiness()
        rows = asked.rows_in(first.lookup, first.title)
    yield Rows(first, np.flatnonzero(rows >= 0), rows[rows >= 0])
    if (rows >= 0).all():
        return
    if files and len(files.urls) > 1 and not files.do_keys_restart(not join.key):
        yield from _elsewhere(join, files, asked, rows < 0, first)
    elif is_first_searched:
        asked.refuse_near_misses(first.lookup, rows, first.title, first)


def _elsewhere(
    join: JoinPlan, files: SideFiles, asked: _Asked, is_due: Mask, first: Side
) -> Iterator[Rows]:
    """The rows that any of the files has for the samples that are still due one."""
    lookup, starts = files.directory(join.read)
    rows = asked.rows_in(lookup, "a side file")
    asked.refuse_near_misses(lookup, rows, "a side file", first)
    samples = np.flatnonzero(is_due & (rows >= 0))
    if not len(samples):
        return
    files.has_strays, rows = True, rows[samples]
    keys = lookup.take(rows)
    for key in keys.filter(lookup.rows_of(keys, other_than=rows) >= 0)[:1].to_pylist():
        raise SchemaError(
            f"two side files have the key {name_text(key)!r}",
            f"Keep one row for each key. {SEVERAL_JOINS}",
        )
    homes = starts.searchsorted(rows, "right") - 1
    for home in np.unique(homes).tolist():
        side = files.side(files.urls[home], join.read, is_own=False)
        yield Rows(side, samples[homes == home], rows[homes == home] - starts[home])
