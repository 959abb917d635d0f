"""A split as a stream of tables that can be divided, reordered and resumed."""

import hashlib
import re
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from .._columns.types import Schema
from .._errors import public_url
from .._order.plan import ORDER_VERSION, Span, part_of, rank_spans, sample_count
from .._order.windows import Windows
from .counts import counted, split_spans
from .inference import whole
from .part import Position, Shard
from .reader import Batch, Cursor, Reader
from .report import Report
from .shuffle import shuffled_tables

RESHARD_BYTES = 32 << 20
# A planned stream can be cut at any sample. This many parts serve any number of workers in use.
MOST_PLANNED_PARTS = 128

Checkpoint: TypeAlias = list[Any]
"""Plain JSON: rows delivered, lap, window, rows of that window, and each lane's cursor."""

_ORDER_OPTIONS = ("shuffle", "seed", "rank", "world_size", "remainder")
_ROW_OPTIONS = ("key_rule", "case_sensitive", "missing")


@dataclass(frozen=True)
class Stream:
    reader: Reader
    shards: Sequence[Shard]
    schema: Schema
    digest: str
    """Of the shards' names and planned counts."""
    listed: Sequence[Span] = ()
    """What a stream reads if it is not planned."""
    epoch: int = 0
    cuts: tuple[tuple[int, int], ...] = ()
    """The part of a planned share that is left: each cut keeps one of so many parts."""

    @staticmethod
    def of(reader: Reader, shards: Sequence[Shard], schema: Schema) -> "Stream":
        # The revision changes with every edit of a dataset's card, and signatures expire.
        names: list[object] = [
            re.sub(r"^(hf://[^@]+)@[^/]+", r"\1", public_url(s.url)) for s in shards
        ]
        if not reader.options.is_planned:
            return Stream(reader, shards, schema, _digest(names), whole(shards))
        shards = counted(reader, shards, reader.required(schema))
        return Stream(reader, shards, schema, _digest(names + [shard.count for shard in shards]))

    @cached_property
    def spans(self) -> Sequence[Span]:
        options = self.reader.options
        if not options.is_planned:
            return self.listed
        spans = rank_spans(
            np.array([shard.count for shard in self.shards], np.int64),
            rank=options.rank,
            world_size=options.world_size,
            remainder=options.remainder,
            seed=options.seed if options.shuffle else None,
            epoch=self.epoch,
        )
        for index, parts in self.cuts:
            spans = part_of(spans, index, parts)
        return spans

    @property
    def part_count(self) -> int:
        if not self.reader.options.is_planned:
            return len(self.listed)
        count = MOST_PLANNED_PARTS
        for index, parts in self.cuts:
            count = len(range(index, count, parts))
        return count

    @property
    def sample_count(self) -> int | None:
        """Of the whole split, if planning has counted it."""
        is_planned = self.reader.options.is_planned
        return sum(shard.count or 0 for shard in self.shards) if is_planned else None

    @property
    def refills(self) -> bool:
        """Ranks wait for each other, so rows that are skipped are made up by starting over."""
        return self.reader.options.world_size > 1 and self.reader.options.remainder != "keep"

    def part(self, index: int, parts: int, members: Sequence[int]) -> "Stream":
        """One of `parts`. Unless the stream is planned, `members` picks its spans."""
        reader = self.reader.divided(parts)
        if self.reader.options.is_planned:
            cut = index, max(1, min(parts, self.part_count))
            return replace(self, reader=reader, cuts=(*self.cuts, cut))
        return replace(self, reader=reader, listed=[self.listed[member] for member in members])

    def resharded(self) -> "Stream":
        required = self.reader.required(self.schema)
        shards, pieces = split_spans(self.reader, self.shards, self.listed, required, RESHARD_BYTES)
        return replace(self, shards=shards, listed=[span for span, _ in pieces])

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides which rows come in which order. A checkpoint holds for it alone."""
        options = self.reader.options
        columns = _digest(list(self.reader.required(self.schema)))
        return {
            "order_version": ORDER_VERSION,
            "shards": self.digest,
            **{name: _plain(getattr(options, name)) for name in (*_ORDER_OPTIONS, *_ROW_OPTIONS)},
            "required_columns": columns,
            "epoch": self.epoch,
            "division": _digest([list(map(tuple, self.listed)), self.cuts]),
        }

    def check(self, saved: Mapping[str, Any], has_started: bool) -> None:
        for name, value in self.identity.items():
            # A worker that has not yet started reports the state of the whole stream.
            if saved[name] != value and (has_started or name not in ("epoch", "division")):
                difference = {
                    "shards": "other shards",
                    "required_columns": "other columns under missing='skip'",
                    "division": "another order of shards, or another number of workers or nodes",
                }.get(name, f"{name}={saved[name]!r}, not {value!r}")
                raise ValueError(
                    f"The state was saved with {difference}. Load the dataset as it was loaded "
                    "then, or start the epoch anew."
                )

    def tables(
        self, saved: Checkpoint | None
    ) -> Generator[tuple[pa.Table, Checkpoint], None, None]:
        """Each table, with the checkpoint that resumes after it."""
        options = self.reader.options
        delivered, lap, *place = saved or (0, 0, 0, 0, [])
        planned = sample_count(list(self.spans)) if self.refills else None
        while self.spans:
            with closing(Report(options)) as report, closing(self._lap(report, *place)) as tables:
                report.is_muted = lap > 0
                for table, place in tables:
                    if lap and planned is not None:
                        table = table.slice(0, planned - delivered)
                    delivered += len(table)
                    if len(table):
                        yield table, [delivered, lap, *place]
                    if lap and delivered == planned:
                        return
            if planned is None or delivered in (0, planned):
                return
            lap, place = lap + 1, [0, 0, []]

    def _lap(
        self, report: Report, window: int, rows: int, lanes: list[list[Any]]
    ) -> Generator[tuple[pa.Table, list[Any]], None, None]:
        options, reader = self.reader.options, self.reader
        cursors = [Cursor(span, Position(*rest) if rest else None) for span, *rest in lanes]
        if not options.shuffle:
            batches = reader.batches(self.shards, self.spans, self.schema, report, *cursors)
            with closing(batches):
                for batch in batches:
                    yield batch.table, [0, 0, [_flat(batch.piece.cursor(batch.reach))]]
            return

        def open_lane(spans: Sequence[Span], cursor: Cursor) -> Generator[Batch, None, None]:
            lane_reader = reader.divided(len(windows.lanes))
            return lane_reader.batches(self.shards, spans, self.schema, report, cursor)

        seeds = options.seed, self.epoch, options.rank, *(index for index, _ in self.cuts)
        windows = Windows(list(self.spans), options.shuffle, seeds)
        with closing(shuffled_tables(windows, window, cursors, rows, open_lane)) as tables:
            for table, window, cursors, rows in tables:
                yield table, [window, rows, list(map(_flat, cursors))]


def _flat(cursor: Cursor) -> list[Any]:
    return [cursor.span, *(cursor.position or ())]


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _digest(values: list[Any]) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
