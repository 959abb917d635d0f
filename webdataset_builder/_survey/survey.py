"""What a load learns from the first samples: the schema, and what the names in its options mean."""

import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from .._columns.chunk import Decoder
from .._columns.paths import paths_in
from .._columns.side import Side
from .._columns.types import Schema, is_media, type_of
from .._errors import SchemaError
from .._index.shard import Shard
from .._reader.judge import Judge
from .._reader.part import Part
from .._reader.reader import Reader
from .._reader.report import Report
from .._tar.keys import KEY
from .inference import infer_schema, whole

# A name that the first samples lack is looked for in this many, and in this much of the shards.
MOST_SEARCHED, MOST_SEARCHED_BYTES = 100_000, 1 << 30
MOST_LISTED = 50


def survey(reader: Reader, splits: Sequence[Sequence[Shard]]) -> tuple[Reader, Schema]:
    """The reader that knows what `columns` means for these shards, and their schema."""
    if not reader.has_open_names:
        declared = reader.selection.declared
        return reader, infer_schema(reader, splits) if declared is None else declared
    if reader.options.join is not None:
        names = {name: None for shards in splits if shards for name in reader.side_names(shards[0])}
        reader = reader.selecting(side_names=list(names))
    sightings = _Sightings(reader)
    schema = infer_schema(reader, splits, sightings.add)
    guess = reader.selection.meaning
    reader = reader.selecting(seen=sightings.fields, side_names=sightings.side_names)
    if reader.selection.meaning != guess:
        sightings = _Sightings(reader)
        schema = infer_schema(reader, splits, sightings.add)
    has_seen_all = reader.options.infer_samples == "all"
    is_cut_short = sightings.is_waiting and not has_seen_all and sightings.search(splits)
    sightings.check(schema, is_cut_short)
    reader = reader.selecting(side_names=sightings.side_names)
    return reader, schema if reader.selection.declared is None else reader.selection.declared


class _Sightings:
    """Whether the names of a filter exist, and whether any key of a side table matches."""

    def __init__(self, reader: Reader) -> None:
        self.fields: dict[str, None] = {}
        self.side_names = dict.fromkeys(reader.selection.side_names or ())
        self._reader = reader
        self._judge = reader.judge if reader.options.filters else None
        self._unseen = set(reader.options.filters.names if self._judge else ()) - {KEY}
        self._unseen -= set(reader.selection.declared or ())
        self._paths: dict[str, None] = {}
        self._has_match = reader.options.join is None
        self._mismatch: SchemaError | None = None
        self._is_first = True

    @property
    def is_waiting(self) -> bool:
        return bool(self._unseen or (self._mismatch and not self._has_match))

    def add(self, part: Part) -> None:
        samples, side = part.chunk.samples, part.side
        self.fields |= dict.fromkeys(samples.fields)
        if side:
            self.side_names |= dict.fromkeys(side.names)
            if side.count and not self._has_match:
                self._has_match = side.matches(samples)
                self._mismatch = self._mismatch or side.mismatch(samples.key(0))
        if self._judge and self._unseen:
            self._look_for_names(self._judge, part, side)
        if self._judge and self._is_first:
            self._is_first = False
            problems = list(self._judge.verdict_on(part.chunk, side).problems.values())
            # Under on_error="skip", a filter of the wrong type would leave out every sample.
            if len(problems) == len(part) > 1 and all(isinstance(p, SchemaError) for p in problems):
                raise SchemaError(problems[0].cause, "Compare with a value of the same type")

    def search(self, splits: Sequence[Sequence[Shard]]) -> bool:
        """Reads on until all is found. True if it gave up before the end of the shards."""
        reader = self._reader.typing()
        report = Report(replace(reader.options, on_error="skip"))
        report.is_muted = True
        for shards in splits:
            count = size = 0
            with closing(reader.parts(shards, whole(shards), report)) as parts:
                for part in parts:
                    self.add(part)
                    count, size = count + len(part), size + int(part.chunk.size.sum())
                    if not self.is_waiting:
                        return False
                    if count > MOST_SEARCHED or size > MOST_SEARCHED_BYTES:
                        return True
        return False

    def check(self, schema: Schema, is_cut_short: bool) -> None:
        if self._unseen and self.fields:
            codec = self._reader.selection.codec
            types = {field: codec(field).type for field in self.fields} | schema
            typed = (paths_in(n, type_) for n, type_ in types.items() if not is_media(type_))
            names = [KEY, *self._paths, *(name for each in typed for name in each)]
            names = list(dict.fromkeys([*names, *self.side_names]))
            rest = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
            later = ". If only later samples have it, pass infer_samples='all'" * is_cut_short
            raise SchemaError(
                f"filters name {', '.join(map(repr, sorted(self._unseen)))}, which does not exist",
                f"Use one of {names[:MOST_LISTED]}{rest}{later}",
            )
        if self._mismatch and not self._has_match:
            if not is_cut_short:
                raise self._mismatch
            warnings.warn(f"Among the first samples, {self._mismatch}", stacklevel=2)

    def _look_for_names(self, judge: Judge, part: Part, side: Side | None) -> None:
        if side:
            self._paths |= dict.fromkeys(side.paths())
            self._unseen -= {
                name for name in self._unseen if side.has(judge.joined.get(name, name))
            }
        decoder = Decoder(part.chunk, judge.tested)
        self._unseen -= {name for name in judge.tested.alternatives or () if decoder.values(name)}
        for field, values in decoder.decoded.items() if self._unseen else ():
            self._paths |= dict.fromkeys(paths_in(field, type_of(list(values.values()))))
