"""A split as a stream of batches that can be divided, reordered and resumed."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from .. import _sizes
from .._index.shard import Position, Shard
from .._order.epoch import FEWEST_WHOLE_SHARDS, Division, Span
from .._reader.batch import Batch
from .._reader.counts import counted, split_spans
from .._reader.reader import Reader, whole_spans
from .checkpoint import STATE_VERSION, Checkpoint, checkpoint_in
from .identity import Identity, division_digest, require_equal
from .resume import EarlierRun, SavedWorker, cuts_text, own_workers
from .share import Epoch, Share, order_of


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

    @staticmethod
    def of(
        reader: Reader,
        shards: Sequence[Shard],
        saved: Sequence[Sequence[SavedWorker]] = (),
    ) -> "Stream":
        """`saved` has the workers of each process of an earlier run."""
        options = reader.plan.order
        are_counted = options.is_planned or bool(saved)
        shards = counted(reader, shards) if are_counted else shards
        if options.shuffle and len(shards) < FEWEST_WHOLE_SHARDS:
            # One scan costs less than reading from the shard's start for each of its spans.
            shards = [replace(shard, keeps_index=True) for shard in shards]
        identity, earlier = Identity(reader, shards, are_counted), None
        if saved:
            workers, epoch = own_workers(saved, identity, len(shards), options.repeat)
            earlier = EarlierRun(workers, epoch, shards, options)
            earlier.check_stamps(reader.storage)
        division = Division(options.rank, options.world_size, options.remainder)
        listed = () if options.is_planned else whole_spans(shards)
        return Stream(reader, shards, identity, division, listed, earlier=earlier)

    # Sizes

    @property
    def total(self) -> int | None:
        """The samples of the whole split, if planning has counted them."""
        is_planned = self.reader.plan.order.is_planned
        return sum(shard.count or 0 for shard in self.shards) if is_planned else None

    @property
    def row_count(self) -> int | None:
        """The rows of this share in this epoch, if that is known."""
        if (total := self.total) is None or self.reader.plan.order.repeat:
            return None
        if self.earlier and self.earlier.epoch == self.epoch:
            return self.earlier.size(self.division)
        first, last = self.division.bounds(total)
        return last - first

    @property
    def share_count(self) -> int:
        """Into how many shares it can be divided."""
        return self.division.share_count if self.reader.plan.order.is_planned else len(self.listed)

    @property
    def refills(self) -> bool:
        """Whether rows are repeated in place of skipped ones, since ranks wait for each other."""
        return self.division.world_size > 1 and self.division.remainder != "keep"

    # Other streams

    def share(self, index: int, count: int, members: Sequence[int]) -> "Stream":
        """One of `count` shares. Unless the stream is planned, `members` picks its spans."""
        cut = index, max(1, min(count, self.share_count))
        return replace(
            self,
            reader=self.reader.divided(count),
            division=self.division._replace(cuts=(*self.division.cuts, cut)),
            listed=[self.listed[member] for member in members] if self.listed else (),
        )

    def resharded(self) -> "Stream":
        size = _sizes.RESHARDED_SPAN
        shards, sized = split_spans(self.reader, self.shards, self.listed, size)
        return replace(self, shards=shards, listed=[span for span, _ in sized])

    # States

    @cached_property
    def start(self) -> Checkpoint:
        if self.earlier and self.earlier.epoch == self.epoch:
            return self.earlier.start(self.division)
        return Checkpoint()

    def state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Plain JSON: the checkpoint, and all that decides which rows follow it."""
        return {
            "version": STATE_VERSION,
            **self.identity.fields,
            **self._layout,
            "cuts": cuts_text(self.division.cuts),
            "checkpoint": checkpoint.as_json(),
        }

    def checkpoint(self, state: Mapping[str, Any]) -> Checkpoint:
        """The inverse of `state`. Raises if the state is not this stream's."""
        checkpoint, layout = checkpoint_in(state), dict(self._layout)
        if state["version"] == 1 and not self.reader.plan.order.shuffle:
            del layout["epoch"]  # Version 1 left it at 0.
        (self._counted if checkpoint.dealt else self).identity.check(state)
        require_equal(state, layout)
        return checkpoint

    @cached_property
    def _layout(self) -> dict[str, Any]:
        rank, world_size, remainder, cuts = self.division
        options = self.reader.plan.order
        return {
            "rank": rank,
            "world_size": world_size,
            "remainder": remainder,
            "repeat": options.repeat,
            "epoch": self.epoch,
            "division": division_digest(self.listed, cuts if options.is_planned else ()),
        }

    # Rows

    def batches(self, start: Checkpoint) -> Generator[Batch[Checkpoint], None, None]:
        skip = start.skip
        with closing(self._epochs(start._replace(skip=0))) as batches:
            for batch in batches:
                if skip < len(batch.table):
                    yield _without_first(batch, skip) if skip else batch
                skip = max(0, skip - len(batch.table))
                del batch

    def _epochs(self, start: Checkpoint) -> Generator[Batch[Checkpoint], None, None]:
        while True:
            rows = yield from self._epoch(start)
            if not self.reader.plan.order.repeat or not (rows or start.repeats in start.dealt):
                return
            later = {repeats: s for repeats, s in start.dealt.items() if repeats > start.repeats}
            start = Checkpoint(start.repeats + 1, later)

    def _epoch(self, start: Checkpoint) -> Generator[Batch[Checkpoint], None, int]:
        options, dealt = self.reader.plan.order, start.dealt.get(start.repeats)
        if not (options.is_planned or dealt):
            epoch = Epoch(self.reader, self.shards, Share(self.listed))
            return epoch.batches(start, None)
        shards, number = list(self._counted.shards), self.epoch + start.repeats
        for shard, *position in dealt.landmarks if dealt else ():
            landmarks = *shards[shard].landmarks, Position(0, *position)
            shards[shard] = replace(shards[shard], landmarks=landmarks)
        order = order_of(np.array([shard.count for shard in shards], np.int64), options, number)
        share = Share.planned(order, number, self.division, options, dealt)
        everything = partial(Share.everything, order, number, self.division, options)
        epoch = Epoch(self.reader, shards, share)
        return epoch.batches(start, everything if self.refills else None)

    @cached_property
    def _counted(self) -> "Stream":
        """A stream that is not planned needs the counts too, once it loads a dealt share."""
        if self.reader.plan.order.is_planned or self.earlier:
            return self
        shards = counted(self.reader, self.shards)
        return replace(self, shards=shards, identity=Identity(self.reader, shards, True))


def _without_first(batch: Batch[Checkpoint], count: int) -> Batch[Checkpoint]:
    table, numbers, after = batch
    return Batch(table.slice(count), numbers[count:], lambda rows: after(count + rows))
