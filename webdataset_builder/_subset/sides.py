"""The side data of one shard while it is read, and the rows that it has for the shard's samples."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.chunk import Decoder
from .._columns.paths import starts_of
from .._columns.side import SPELL_ALIKE, Match, Rows, Side
from .._columns.types import STRING
from .._errors import SchemaError
from .._tar.buffers import Ints, Mask
from .._tar.members import NO_MEMBERS, name_text
from .._tar.samples import Samples
from .matching import Asked, NearMisses, texts_of
from .side_files import InFiles, SideData, SideFiles, Wanted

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
            found = list(
                _found(
                    join,
                    data,
                    first,
                    Asked(decoder.samples, join.key and texts_of(decoder, join.key)),
                )
            )
            names = (name for each in found for name in each.side.names if join.takes_late)
            late = {name: name for name in names if name not in join.offered}
            matches.append(Match(found, {**join.columns, **late}, join.replaces))
        return matches

    def unmatched(
        self, samples: Samples, so_far: Mapping[int, SchemaError] | None = None
    ) -> dict[int, SchemaError]:
        """An error for each join that has no row for these samples, nor for those `so_far`."""
        errors = {}
        for number in range(len(self.joins)) if so_far is None else so_far:
            join, data = self.joins[number], self.data[number]
            is_own = isinstance(data, InFiles) and data.own and not data.files.has_strays
            if not is_own or join.key or not len(samples):
                continue
            first = self.firsts[number]
            # One of the first few samples usually has a row.
            tries = (_found(join, data, first, Asked(some)) for some in (samples[:8], samples))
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
        """The shard's samples, without members, if its own file has rows for just so many."""
        [data], [side] = self.data, self.firsts
        keys = side.keys.cast(pa.large_binary()).combine_chunks()
        if len(keys) != count and side.schema.get(STATUS) == STRING:
            keys = keys.filter(pc.equal(side.table[STATUS].combine_chunks(), "success"))
        if (
            not isinstance(data, InFiles)
            or data.files.has_strays
            or not data.own
            or len(keys) != count
        ):
            return None
        return Samples(NO_MEMBERS, np.empty(0, np.int32), [], keys, np.zeros(count + 1, np.int64))


def mismatch(side: Side, asked: object, name: str | None = None) -> SchemaError:
    return SchemaError(
        f"no key of {side.title} matches a sample: its column {side.key!r} holds "
        f"{side.table[side.key][0].as_py()!r}, and a sample's {name or 'key'} is {asked!r}",
        SPELL_ALIKE,
    )


_near_misses: WeakKeyDictionary[Side, NearMisses] = WeakKeyDictionary()


def _found(join: JoinPlan, data: SideData, first: Side, asked: Asked) -> Iterator[Rows]:
    files = data.files if isinstance(data, InFiles) else None
    if files and len(asked.samples) and not len(first.table):
        raise first.emptiness()
    has_others = files and len(files.urls) > 1
    rows = np.full(len(asked.samples), -1)
    if not has_others or (isinstance(data, InFiles) and data.own):
        rows = asked.rows_in(first.lookup, first.title)
    yield Rows(first, np.flatnonzero(rows >= 0), rows[rows >= 0])
    if (rows >= 0).all():
        return
    if first not in _near_misses:
        _near_misses[first] = NearMisses(first.lookup, first.title, first.has_numbers_as_keys)
    if files and has_others:
        yield from _elsewhere(join, files, asked, rows < 0)
    else:
        _near_misses[first].refuse(asked, rows)


def _elsewhere(join: JoinPlan, files: SideFiles, asked: Asked, is_due: Mask) -> Iterator[Rows]:
    """The rows that other files have for the samples that are still due one."""
    lookup, starts, repeated, near_misses = files.directory
    rows: Ints = asked.rows_in(lookup, "a side file")
    near_misses.refuse(asked, rows)
    samples = np.flatnonzero(is_due & (rows >= 0))
    if not len(samples) or files.do_keys_restart:
        return
    files.has_strays, rows = True, rows[samples]
    keys = lookup.take(rows)
    for key in keys.filter(repeated.rows_of(keys) >= 0)[:1].to_pylist():
        raise SchemaError(
            f"two side files have the key {name_text(key)!r}",
            "Keep one row for each key. Join tables of different columns as "
            "join=[Join(first), Join(second)]",
        )
    homes = starts.searchsorted(rows, "right") - 1
    for home in np.unique(homes).tolist():
        side = files.side(files.urls[home], join.read, is_own=False)
        yield Rows(side, samples[homes == home], rows[homes == home] - starts[home])
