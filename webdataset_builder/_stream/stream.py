"""A split as a stream of batches that can be divided, reordered and resumed."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .. import _sizes
from .._errors import WebDatasetError
from .._index.shard import Position, Shard
from .._order.epoch import FEWEST_WHOLE_SHARDS, MOST_SHARES, Cut, Division, Order, Span
from .._order.stretches import Stretches, cut, length, stretch, without
from .._plan.plan import Ordering
from .._reader.counts import counted, split_spans
from .._reader.part import Batch
from .._reader.reader import NUMBER, Reader, whole_spans
from .._tar.keys import KEY, URL
from .checkpoint import (
    START,
    STATE_VERSION,
    Checkpoint,
    Identity,
    State,
    cuts_text,
    division_digest,
    division_in,
    require_equal,
    upgraded,
)
from .gauge import Gauge
from .resume import EarlierRun, SavedWorker, own_workers
from .share import Epoch, Share, order_of

Numbers = dict[tuple[str, str], set[int]]
"""Samples' numbers in their shard, by URL and key. A shard may hold a key twice."""


class Rows(NamedTuple):
    """Those from `first` up to `last` of the rows that a division has in epoch 0."""

    division: Division
    first: int
    last: int


@dataclass(frozen=True)
class Stream:
    """A planned stream takes its order from the shards' counts. Any other reads `listed`."""

    reader: Reader
    shards: Sequence[Shard]
    identity: Identity
    division: Division
    listed: Sequence[Span] = ()
    epoch: int = 0
    earlier: EarlierRun | None = None
    """The run that `resume` takes up."""
    kept: tuple[Rows, ...] = ()
    """What each `take` or `skip` kept of the stream before it. `division` divides the last."""
    held_out: tuple[int, ...] = ()
    """How many rows each `skip` has added to `dropped`. A state has to name these numbers."""
    dropped: Numbers = field(default_factory=dict)
    sighted: Numbers | None = None
    """If given, each sample that is read is noted here."""

    @staticmethod
    def of(
        reader: Reader, shards: Sequence[Shard], saved: Sequence[Sequence[SavedWorker]] = ()
    ) -> "Stream":
        """`saved` has the workers of each process of an earlier run."""
        options = reader.plan.order
        if options.bucket_by:
            Gauge(reader.plan)  # A wrong name is refused before the shards are counted.
        are_counted = options.is_planned or bool(saved)
        shards = counted(reader, shards) if are_counted else shards
        if options.shuffle and len(shards) < FEWEST_WHOLE_SHARDS:
            # One scan costs less than reading from the shard's start for each of its spans.
            shards = [replace(shard, keeps_index=True) for shard in shards]
        identity, earlier, epoch = Identity(reader, shards, are_counted), None, 0
        if saved:
            workers, epoch = own_workers(saved, identity, len(shards), options.repeat)
            earlier = EarlierRun(workers, epoch, shards, options)
            earlier.check_stamps(reader.storage)
        division = Division(options.rank, options.world_size, options.remainder)
        listed = () if options.is_planned else whole_spans(shards)
        return Stream(reader, shards, identity, division, listed, epoch, earlier)

    @property
    def options(self) -> Ordering:
        return self.reader.plan.order

    # Sizes

    @property
    def total(self) -> int | None:
        """The samples that `division` divides, if planning has counted them."""
        if self.kept:
            return self.kept[-1].last - self.kept[-1].first
        return sum(shard.count or 0 for shard in self.shards) if self.options.is_planned else None

    @property
    def row_count(self) -> int | None:
        """The rows of this share in this epoch, if that is known."""
        if (total := self.total) is None or self.options.repeat or self.held_out:
            return None
        if self.reader.plan.on_error == "skip" and not self.refills:
            return None
        if self.earlier and self.earlier.epoch == self.epoch:
            return self.earlier.size(self.division)
        return self.division.size(total)

    @property
    def share_count(self) -> int:
        """Into how many shares `datasets` may divide it."""
        return self.division.share_count if self.options.is_planned else len(self.listed)

    @property
    def ranks(self) -> Division:
        """The division among ranks, which may have come before a `take` or `skip`."""
        divisions = (rows.division for rows in self.kept)
        return next((each for each in divisions if each.world_size > 1), self.division)

    @property
    def refills(self) -> bool:
        """Whether rows are repeated in place of skipped ones, to keep ranks or batches in step."""
        are_equal = self.ranks.world_size > 1 and self.ranks.remainder != "keep"
        return are_equal or bool(self.options.bucket_by)

    # Other streams

    def for_rank(self, rank: int, world_size: int) -> "Stream":
        return replace(self, division=self.division._replace(rank=rank, world_size=world_size))

    def cut(self, cut: Cut, members: Sequence[int] = ()) -> "Stream":
        """One of several shares. Unless the stream is planned, `members` picks its spans."""
        return replace(
            self,
            reader=self.reader.divided(cut.shares),
            division=self.division.cut(cut),
            listed=[self.listed[member] for member in members] if self.listed else (),
        )

    def rows(self, first: int, last: int | None) -> "Stream":
        """Some rows of epoch 0, as a stream that has the same samples in every epoch."""
        rows = range(self.division.size(self.total or 0))[first:last]
        whole = Division(remainder=self.division.remainder)
        earlier, (division, start, _) = self.kept, Rows(self.division, 0, 0)
        if self.kept and self.division == whole:
            # A part of a part is counted in the original order, so the two ranges become one.
            earlier, (division, start, _) = self.kept[:-1], self.kept[-1]
        kept = Rows(division, start + rows.start, start + rows.start + len(rows))
        return replace(self, kept=(*earlier, kept), division=whole)

    def without(self, samples: Numbers, count: int) -> "Stream":
        """Drops these samples wherever they come. They were the first `count` rows of some pass."""
        dropped = {name: at | self.dropped.get(name, set()) for name, at in samples.items()}
        return replace(self, dropped=self.dropped | dropped, held_out=(*self.held_out, count))

    def resharded(self) -> "Stream":
        size = _sizes.RESHARDED_SPAN
        shards, sized = split_spans(self.reader, self.shards, self.listed, size)
        return replace(self, shards=shards, listed=[span for span, _ in sized])

    def in_first_order(self) -> "Stream":
        """The stream in version 1 of the order, where `shard` makes a cut and not a rank."""
        division = self.division._replace(version=1)
        if division.world_size != self.options.world_size:
            shard = Cut(division.rank, min(division.world_size, MOST_SHARES))
            division = Division(0, 1, division.remainder, (shard, *division.cuts), 1)
        return replace(self, division=division)

    # States

    @cached_property
    def start(self) -> Checkpoint:
        if self.earlier and self.earlier.epoch == self.epoch:
            return self.earlier.start(self.division)
        return START

    def state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Plain JSON: the checkpoint, and all that decides which rows follow it."""
        return {
            "version": STATE_VERSION,
            **self.identity.fields,
            **self._layout,
            "cuts": cuts_text(self.division.cuts),
            "checkpoint": checkpoint.as_json(),
        }

    def checkpoint(self, saved: State, is_in_step: bool = True) -> Checkpoint:
        """The inverse of `state`. Raises if the state is not for this stream.

        `is_in_step` says that all ranks take rows at one pace, so that any rank's state will do.
        """
        state = upgraded(saved, self.identity, self.epoch)
        checkpoint, theirs = Checkpoint.of_json(state["checkpoint"]), division_in(state, ())
        (self._counted if checkpoint.dealt else self).identity.check(state)
        if state["checkpoint"] == START.as_json():
            return START  # The start of an epoch is the same place on any layout.
        is_equal = theirs.remainder != "keep" or (self.total or 0) % theirs.world_size == 0
        if theirs.rank != self.ranks.rank and is_in_step and is_equal and not checkpoint.dealt:
            require_equal(state, self._layout | {"rank": theirs.rank})
            return self._in_step_with(checkpoint)
        require_equal(state, self._layout)
        return checkpoint

    def _in_step_with(self, theirs: Checkpoint) -> Checkpoint:
        start = Checkpoint(theirs.repeats, short=theirs.short)
        if self.reader.plan.on_error == "skip" and not self.options.bucket_by:
            # Only reading tells how many of this rank's samples were skipped on the way.
            return start._replace(skip=theirs.rows + theirs.skip)
        own = self._share(start).after(theirs.rows + theirs.skip)
        return own._replace(repeats=start.repeats, short=start.short)

    @cached_property
    def _layout(self) -> dict[str, Any]:
        cuts = self.division.cuts if self.options.is_planned else ()
        parts = [f"{cuts_text(d.cuts)} {first}:{last}" for d, first, last in self.kept]
        return {
            "order_version": self.division.version,
            "world_size": self.ranks.world_size,
            "rank": self.ranks.rank,
            "remainder": self.division.remainder,
            "repeat": self.options.repeat,
            "epoch": self.epoch,
            "parts": " ".join([*parts, *map(str, self.held_out)]),
            "division": division_digest(self.listed, cuts),
        }

    # Rows

    def batches(self, start: Checkpoint) -> Generator[Batch[Checkpoint], None, None]:
        skip = start.skip
        with closing(self._epochs(start._replace(skip=0))) as batches:
            for batch in batches:
                if skip < len(batch.table):
                    yield from self._sifted(_without_first(batch, skip) if skip else batch)
                skip = max(0, skip - len(batch.table))
                del batch

    @property
    def _sifts(self) -> bool:
        return self.sighted is not None or bool(self.dropped)

    def _sifted(self, batch: Batch[Checkpoint]) -> list[Batch[Checkpoint]]:
        """The batch without the samples that are `dropped`, unless no row is left."""
        if not self._sifts:
            return [batch]
        table, numbers, after = batch

        kept = []
        for row, sample in enumerate(zip(names_in(table), table[NUMBER].to_pylist(), strict=True)):
            name, number = sample
            if self.sighted is not None:
                self.sighted.setdefault(name, set()).add(number)
            if number not in self.dropped.get(name, ()):
                kept.append(row)
        if len(kept) in (0, len(table)):
            return [batch] if kept else []
        return [Batch(table.take(kept), numbers[kept], lambda rows: after(kept[rows - 1] + 1))]

    def _epochs(self, start: Checkpoint) -> Generator[Batch[Checkpoint], None, None]:
        while True:
            end = yield from self._epoch(start)
            if not self.options.repeat:
                return
            if not (end.rows or start.repeats in start.dealt):
                return self._require_rows()
            later = {repeats: s for repeats, s in start.dealt.items() if repeats > start.repeats}
            start = Checkpoint(start.repeats + 1, later, short=end.short)

    def _require_rows(self) -> None:
        """One worker's share may be empty, but not the whole of an endless stream."""
        reader = replace(self.reader, stops_early=True)
        batches = reader.batches(self.shards, whole_spans(self.shards), reader.report(True))
        with closing(batches):
            if not next(batches, None):
                raise WebDatasetError(
                    "the stream has no rows, so repeat=True has nothing to repeat",
                    "Check that the shards hold samples, and that `filters` or `missing` keep any",
                )

    def _epoch(self, start: Checkpoint) -> Generator[Batch[Checkpoint], None, Checkpoint]:
        dealt = start.dealt.get(start.repeats)
        reader = replace(self.reader, has_numbers=self._sifts)
        if not (self.options.is_planned or dealt):
            return Epoch(reader, self.shards, Share(self.listed)).batches(start, None)
        shards = list(self._counted.shards)
        for shard, *position in dealt.landmarks if dealt else ():
            landmarks = *shards[shard].landmarks, Position(0, *position)
            shards[shard] = replace(shards[shard], landmarks=landmarks)
        everything = partial(self._everything, self.epoch + start.repeats)
        epoch = Epoch(reader, shards, self._share(start))
        return epoch.batches(start, everything if self.refills else None)

    def _share(self, start: Checkpoint) -> Share:
        epoch = self.epoch + start.repeats
        order = self._order(epoch)
        stretches = self._share_of_kept(order) if self.kept else None
        return Share.planned(order, epoch, self.division, self.options, start, stretches)

    def _everything(self, epoch: int) -> Share:
        order = self._order(epoch)
        everything = stretch(0, order.total)
        return Share.planned(order, epoch, self.division, self.options, START, everything)

    def _share_of_kept(self, order: Order) -> Stretches:
        *before, (division, first, last) = self.kept
        share = replace(self, kept=tuple(before), division=division, epoch=0)._share(START)
        samples = without(share.rest(share.after(first)), share.rest(share.after(last)))
        places = self._order(0).moved(samples, order)
        # Padding comes from these samples too, so it can bring in none that were held out.
        padded = np.concatenate([places, places + order.total])
        share_of_kept = cut(padded, *self.division.bounds(last - first))
        if length(share_of_kept) < self.division.size(last - first):
            raise ValueError(
                "What `take` or `skip` has left of this rank's share is mostly padding. Call it "
                "before the stream is split, or pass remainder='drop'."
            )
        return share_of_kept

    def _order(self, epoch: int) -> Order:
        counts = np.array([shard.count for shard in self._counted.shards], np.int64)
        return order_of(counts, self.options, epoch)

    @cached_property
    def _counted(self) -> "Stream":
        """A stream that is not planned needs the counts too, once it loads a dealt share."""
        if self.options.is_planned or self.earlier:
            return self
        shards = counted(self.reader, self.shards)
        return replace(self, shards=shards, identity=Identity(self.reader, shards, True))


def names_in(table: pa.Table) -> Iterator[tuple[str, str]]:
    return zip(table[URL].to_pylist(), table[KEY].to_pylist(), strict=True)


def _without_first(batch: Batch[Checkpoint], count: int) -> Batch[Checkpoint]:
    table, numbers, after = batch
    return Batch(table.slice(count), numbers[count:], lambda rows: after(count + rows))
