"""A split as a stream of tables that can be divided, reordered and resumed."""

import hashlib
import json
import re
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from .._columns.types import Schema
from .._errors import ShardError, public_url
from .._order.plan import (
    FEWEST_WHOLE_SHARDS,
    ORDER_VERSION,
    Span,
    part_of,
    rank_spans,
    sample_count,
)
from .._order.windows import Windows
from .._storage.storage import is_local
from .counts import counted, split_spans
from .inference import whole
from .part import Position, Shard
from .pieces import Batch, Cursor
from .reader import Reader
from .report import Report
from .shuffle import Place, shuffled_tables

RESHARD_BYTES = 32 << 20
# A planned stream can be cut at any sample. This many parts serve any number of workers in use.
MOST_PLANNED_PARTS = 128

Checkpoint: TypeAlias = list[Any]
"""Plain JSON: rows delivered, the lap, and a `Place`."""

_ORDER_OPTIONS = ("shuffle", "seed", "rank", "world_size", "remainder")
_ROW_OPTIONS = ("key_rule", "case_sensitive", "missing")
_DIGESTS = {
    "shards": "other shards, or one has changed since the state was saved",
    "columns": "other columns",
    "division": "another order of shards, or another share of them (workers, nodes or reshard)",
}


class Bookmarks:
    """Checkpoints within one table, so that a resume need not read its first rows again."""

    def __init__(self, batch: Batch, delivered: int, lap: int) -> None:
        self._batch, self._delivered, self._lap = batch, delivered, lap

    def after(self, rows: int) -> Checkpoint:
        cursor = self._batch.piece.cursor(int(self._batch.rows[rows]))
        return [self._delivered + rows, self._lap, *_flat(Place([cursor]))]


class Delivery(NamedTuple):
    table: pa.Table
    checkpoint: Checkpoint
    """Resumes after the table."""
    bookmarks: Bookmarks | None
    """None in a shuffled order."""


@dataclass(frozen=True)
class Stream:
    reader: Reader
    shards: Sequence[Shard]
    schema: Schema
    digest: str
    """Of the shards' names, local sizes and planned counts."""
    listed: Sequence[Span] = ()
    """What a stream reads if it is not planned."""
    epoch: int = 0
    cuts: tuple[tuple[int, int], ...] = ()
    """The part of a planned share that is left: each cut keeps one of so many parts."""

    @staticmethod
    def of(reader: Reader, shards: Sequence[Shard], schema: Schema) -> "Stream":
        names: list[object] = [_name(reader, shard.url) for shard in shards]
        if not reader.options.is_planned:
            return Stream(reader, shards, schema, _digest(names), whole(shards))
        shards = counted(reader, shards, reader.required(schema))
        if reader.options.shuffle and len(shards) < FEWEST_WHOLE_SHARDS:
            # One scan costs less than reading from the shard's start for each of its pieces.
            shards = [replace(shard, keeps_index=True) for shard in shards]
        return Stream(reader, shards, schema, _digest(names + [shard.count for shard in shards]))

    @cached_property
    def spans(self) -> Sequence[Span]:
        options = self.reader.options
        if not options.is_planned:
            return self.listed
        spans = self._share(options.rank, options.world_size)
        for index, parts in self.cuts:
            spans = part_of(spans, index, parts)
        return spans

    def _share(self, rank: int, world_size: int) -> list[Span]:
        options = self.reader.options
        return rank_spans(
            np.array([shard.count for shard in self.shards], np.int64),
            rank=rank,
            world_size=world_size,
            remainder=options.remainder,
            seed=options.seed if options.shuffle else None,
            epoch=self.epoch,
        )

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
        columns = options.columns or ()
        selected = columns.items() if isinstance(columns, Mapping) else columns
        return {
            "order_version": ORDER_VERSION,
            "shards": self.digest,
            **{name: _plain(getattr(options, name)) for name in (*_ORDER_OPTIONS, *_ROW_OPTIONS)},
            "columns": _digest([sorted(selected), sorted(self.reader.required(self.schema))]),
            "epoch": self.epoch,
            "division": _digest([self.listed, self.cuts]),
        }

    def check(self, saved: Mapping[str, Any]) -> None:
        # Options come first: with other ones, the counts in the shards' digest differ too.
        for name in sorted(self.identity, key=lambda name: name in _DIGESTS):
            if saved[name] != (value := self.identity[name]):
                difference = _DIGESTS.get(name, f"{name}={saved[name]!r}, not {value!r}")
                raise (ShardError if name == "shards" else ValueError)(
                    f"The state was saved with {difference}. Load the dataset as it was loaded "
                    "then, or start the epoch anew."
                )

    def tables(self, saved: Checkpoint | None) -> Generator[Delivery, None, None]:
        """Lap 0 reads the share. If it `refills`, lap 1 repeats rows of it to make up for those
        that were skipped, and where too few of them are readable, later laps draw on all shards.
        """
        delivered, lap, place = _parsed(saved) if saved else (0, 0, Place())
        planned = sample_count(self.spans) if self.refills else 0
        while self.spans and (lap == 0 or delivered < planned):
            spans = self.spans if lap < 2 else self._share(0, 1)
            report = Report(self.reader.options)
            report.is_muted = lap > 0
            is_barren = place == Place()
            with closing(report), closing(self._lap(spans, place, report)) as tables:
                for table, place, batch in tables:
                    if lap:
                        table = table.slice(0, planned - delivered)
                    if len(table):
                        bookmarks = batch and Bookmarks(batch, delivered, lap)
                        delivered, is_barren = delivered + len(table), False
                        yield Delivery(table, [delivered, lap, *_flat(place)], bookmarks)
                    if lap and delivered == planned:
                        return
            if lap >= 2 and is_barren:
                return
            lap, place = lap + 1, Place()

    def _lap(
        self, spans: Sequence[Span], place: Place, report: Report
    ) -> Generator[tuple[pa.Table, Place, Batch | None], None, None]:
        options, reader = self.reader.options, self.reader
        if not options.shuffle:
            batches = reader.batches(self.shards, spans, self.schema, report, *place.cursors)
            with closing(batches):
                for batch in batches:
                    yield batch.table, Place([batch.piece.cursor(batch.reach)]), batch
            return

        def open_lane(lane: Sequence[Span], cursor: Cursor) -> Generator[Batch, None, None]:
            lane_reader = reader.divided(len(windows.lanes), take_turns=True)
            return lane_reader.batches(self.shards, lane, self.schema, report, cursor)

        seeds = options.seed, self.epoch, options.rank, *(index for index, _ in self.cuts)
        windows = Windows(list(spans), options.shuffle, seeds)
        with closing(shuffled_tables(windows, place, open_lane)) as tables:
            for table, after in tables:
                yield table, after, None


def _name(reader: Reader, url: str) -> str:
    """What tells a shard from others without a request."""
    if is_local(url):
        return f"{url} {reader.storage.source(url).stat().size}"
    if url.startswith("hf://"):  # The revision changes with every edit of a dataset's card.
        return re.sub(r"@[^/]+", "", url, count=1)
    return public_url(url)  # Signatures expire.


def _flat(place: Place) -> list[Any]:
    return [[[span, *(position or ())] for span, position in place.cursors], *place[1:]]


def _parsed(checkpoint: Checkpoint) -> tuple[int, int, Place]:
    delivered, lap, lanes, *rest = checkpoint
    cursors = [Cursor(span, Position(*position) if position else None) for span, *position in lanes]
    return delivered, lap, Place(cursors, *rest)


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _digest(values: list[Any]) -> str:
    return hashlib.sha256(json.dumps(values, default=int).encode()).hexdigest()[:16]
