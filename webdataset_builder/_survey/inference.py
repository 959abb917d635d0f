"""Finds a schema: from a split's first samples, or by widening it while a cache is built."""

import sys
import warnings
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Literal

import pyarrow as pa

from .._columns.types import Schema, has_drifted
from .._index.shard import Shard
from .._options import DefaultCount
from .._reader.part import Part, Parts, settle
from .._reader.reader import Reader, whole_spans
from .._reader.report import Report
from .._tar.members import BLOCK
from .grouping import GroupingCheck

DEFAULT_BYTES = 16 << 20
FEWEST_SAMPLES = 5
MOST_LISTED = 20


def infer_schema(
    reader: Reader,
    splits: Sequence[Sequence[Shard]],
    limit: int | Literal["all"],
    visit: Callable[[Part], None] = lambda _: None,
) -> Schema:
    """Bad samples and damage are passed over here: they are reported when the data is read."""
    plan = reader.plan
    reader = replace(reader, plan=plan.for_types(), stops_early=limit != "all")
    schema: Schema = {}
    fields: dict[str, None] = {}
    for shards in filter(None, splits):
        grouping, report = GroupingCheck(plan), Report(is_muted=True)
        parts = _first_parts(reader.parts(shards, whole_spans(shards), report), limit, visit)
        with closing(reader.with_schema(schema).widening(parts)) as conversions:
            for part, _, schema in conversions:  # noqa: B007
                grouping.add(part)
        if report.damage and not grouping.fields and not schema and plan.on_error == "raise":
            raise report.damage[0]
        # A count file vouches for the samples, even if each of them has only one member.
        if any(shard.count is None for shard in shards):
            grouping.check()
        fields |= grouping.fields
    known = (
        schema
        if plan.selection.declared is None
        else {c for f in fields for c in plan.selection.columns_of(f)}
    )
    if unseen := [name for name in plan.selection.feeds or () if name not in known]:
        message = f"None of the first samples has a member for {unseen}. {fields_text(fields)}"
        warnings.warn(message, stacklevel=2)
    return schema


def fields_text(fields: Collection[str]) -> str:
    rest = f" and {len(fields) - MOST_LISTED} more" if len(fields) > MOST_LISTED else ""
    return f"The fields are {list(fields)[:MOST_LISTED]}{rest}."


def _first_parts(parts: Parts, limit: int | Literal["all"], visit: Callable[[Part], None]) -> Parts:
    most_samples = sys.maxsize if limit == "all" else limit
    most_bytes = DEFAULT_BYTES if isinstance(limit, DefaultCount) else sys.maxsize
    count = size = 0
    with closing(parts):
        for part in parts:
            chunk = part.chunk
            ends = size + (chunk.size + BLOCK).cumsum()[chunk.samples.bounds[1:] - 1]
            by_size = max(int(ends.searchsorted(most_bytes)) + 1, FEWEST_SAMPLES - count)
            room = min(by_size, most_samples - count)
            visit(part)
            yield part.cut(0, min(room, len(ends)))
            if room <= len(ends):
                return
            count, size = count + len(ends), int(ends[-1])


class Widening:
    """Reads shards whole, for tables of the plan's schema, which may prove too narrow.

    From the first value that does not fit, it yields no more tables but reads on. `schema` then
    fits everything, so one more pass is enough however often the data drifts.
    """

    def __init__(self, reader: Reader, widest: Schema) -> None:
        self._reader, self.schema = reader, widest

    def tables(self, shards: Sequence[Shard]) -> Generator[tuple[int, pa.Table], None, None]:
        written, reader = self._reader.plan.schema, self._reader.with_schema(self.schema)
        report = Report(reader.plan.on_error, is_muted=has_drifted(written, self.schema))
        conversions = reader.widening(reader.parts(shards, whole_spans(shards), report))
        with closing(conversions), closing(report):
            for part, conversion, self.schema in conversions:
                report.is_muted = has_drifted(written, self.schema)
                if not report.is_muted:
                    yield from ((part.span, b.table) for b in settle(part, conversion, report))
