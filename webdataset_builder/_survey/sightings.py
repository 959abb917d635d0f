"""Checks against the first samples that a filter's names exist, and that side data matches."""

import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from .._columns.chunk import Decoder
from .._columns.selection import paths_in
from .._columns.side import Match, Side
from .._columns.types import Schema, is_media, type_of
from .._errors import SchemaError
from .._index.shard import Shard
from .._plan.draft import Seen
from .._reader.part import Part
from .._reader.reader import Reader, whole_spans
from .._reader.report import Report
from .._subset.sides import mismatch
from .._tar.keys import KEY

# A name that the first samples lack is looked for in this many, and in this much of the shards.
MOST_SEARCHED, MOST_SEARCHED_BYTES = 100_000, 1 << 30
MOST_LISTED = 50


def side_columns(splits: Sequence[Sequence[Shard]], joins: int) -> list[dict[str, None]]:
    """For each join, the columns that it has for the first shard of any split."""
    columns: list[dict[str, None]] = [{} for _ in range(joins)]
    for shards in filter(None, splits):
        for of_join, data in zip(columns, shards[0].sides, strict=True):
            of_join |= dict.fromkeys(data.names if isinstance(data, Side) else data.columns())
    return columns


class Sightings:
    def __init__(self, reader: Reader, seen: Seen) -> None:
        plan = self._plan = reader.plan
        self._reader = replace(reader, plan=plan.for_types(), stops_early=True)
        self._fields = dict.fromkeys(seen.fields or ())
        self._side_columns = [dict.fromkeys(names) for names in seen.side_columns]
        self._judge = plan.judge if plan.judge and plan.judge.filter else None
        self._unseen = set(self._judge.filter.names if self._judge and self._judge.filter else ())
        self._unseen -= {KEY, *(plan.selection.declared or ())}
        self._paths: dict[str, None] = {}
        self._matched: set[int] = set()
        self._mismatches: dict[int, SchemaError] = {}
        """By join, for as long as none of its rows has met a sample."""
        self._is_first = True

    @property
    def seen(self) -> Seen:
        return Seen(list(self._fields), list(map(list, self._side_columns)))

    def add(self, part: Part) -> None:
        self._fields |= dict.fromkeys(part.chunk.samples.fields)
        selection = self._reader.plan.selection
        decoder = Decoder(part.chunk, selection.also or selection)
        matches = part.sides.matches(decoder)
        for number, match in enumerate(matches):
            self._note(number, match, decoder)
        if self._judge and self._unseen:
            self._look_for_names(decoder, matches)
        if self._judge and self._is_first:
            problems = list(self._judge.verdict(part.chunk, part.sides).problems.values())
            # Under on_error="skip", a filter of the wrong type would leave out every sample.
            if len(problems) == len(part) > 1 and all(isinstance(p, SchemaError) for p in problems):
                raise SchemaError(problems[0].cause, "Compare with a value of the same type")
        self._is_first = False

    def check(self, splits: Sequence[Sequence[Shard]], schema: Schema, has_seen_all: bool) -> None:
        is_cut_short = self._is_waiting and not has_seen_all and self._search(splits)
        if self._unseen and self._fields:
            codecs = self._plan.selection.codecs
            types = {field: codecs.of(field).type for field in self._fields} | schema
            typed = (paths_in(n, type_) for n, type_ in types.items() if not is_media(type_))
            names = [KEY, *self._paths, *(name for each in typed for name in each)]
            names = list(dict.fromkeys([*names, *(n for j in self._plan.joins for n in j.offered)]))
            rest = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
            later = ". If only later samples have it, pass infer_samples='all'" * is_cut_short
            raise SchemaError(
                f"filters name {', '.join(map(repr, sorted(self._unseen)))}, which does not exist",
                f"Use one of {names[:MOST_LISTED]}{rest}{later}",
            )
        for error in self._mismatches.values():
            if not is_cut_short:
                raise error
            warnings.warn(f"Among the first samples, {error}", stacklevel=2)

    @property
    def _is_waiting(self) -> bool:
        return bool(self._unseen or self._mismatches)

    def _search(self, splits: Sequence[Sequence[Shard]]) -> bool:
        """Reads on until all is found. True if it gave up before the end of the shards."""
        for shards in splits:
            count = size = 0
            parts = self._reader.parts(shards, whole_spans(shards), Report(is_muted=True))
            with closing(parts):
                for part in parts:
                    self.add(part)
                    count, size = count + len(part), size + int(part.chunk.size.sum())
                    if not self._is_waiting:
                        return False
                    if count > MOST_SEARCHED or size > MOST_SEARCHED_BYTES:
                        return True
        return False

    def _note(self, number: int, match: Match, decoder: Decoder) -> None:
        join, first = self._plan.joins[number], match.found[0].side
        self._side_columns[number] |= dict.fromkeys(n for f in match.found for n in f.side.names)
        if len(match.samples_with()):
            self._matched.add(number)
            self._mismatches.pop(number, None)
        elif len(first.table) and number not in self._matched:
            asked = decoder.by_sample(join.key)[0] if join.key else decoder.samples.key(0)
            self._mismatches.setdefault(number, mismatch(first, asked, join.key))

    def _look_for_names(self, decoder: Decoder, matches: list[Match]) -> None:
        assert self._judge
        for match, entries in zip(matches, self._judge.in_sides, strict=True):
            for side, *_ in match.found:
                self._paths |= dict.fromkeys(side.paths())
                self._unseen -= {n for n in self._unseen if side.has(entries.get(n, n))}
        self._unseen -= {name for name in self._judge.tested.feeds or () if decoder.values(name)}
        for field, values in decoder.decoded.items() if self._unseen else ():
            self._paths |= dict.fromkeys(paths_in(field, type_of(list(values.values()))))
