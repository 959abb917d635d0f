"""A worker's share of one epoch: its spans, what a checkpoint leaves of them, and their batches."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate

from .._errors import naming
from .._index.scan import is_compressed, try_scan_copy
from .._index.shard import Position, Shard
from .._order.epoch import FEWEST_WHOLE_SHARDS, Division, Order, Span, sample_count, stretches_of
from .._order.stretches import NOTHING, Stretches, below, cut, joined, length, lengths, stretch
from .._order.windows import Buckets, Windows
from .._plan.plan import Ordering
from .._reader.part import Batch
from .._reader.reader import Reader
from .._reader.report import Report
from .._storage.storage import CurrentSources
from .._tar.buffers import Ints
from .._threads import one_ahead
from .checkpoint import START, Checkpoint, bits_in, unpacked
from .shuffle import shuffled_batches


def order_of(counts: Ints, options: Ordering, epoch: int) -> Order:
    return Order(counts, options.seed if options.shuffle else None, epoch)


class Share:
    def __init__(
        self,
        spans: Sequence[Span],
        total: int | None = None,
        windows: Windows | None = None,
        dropped: Stretches = NOTHING,
    ) -> None:
        """`total` is the number of samples in the epoch. `windows` mixes the spans."""
        self.spans, self.windows = spans, windows
        self.size = sample_count(spans)
        self._total, self._dropped = total, dropped

    @staticmethod
    def planned(
        order: Order,
        epoch: int,
        division: Division,
        options: Ordering,
        start: Checkpoint = START,
        stretches: Stretches | None = None,
    ) -> "Share":
        """Reads what `resume` dealt to `start`, or else `stretches`, or else the division's own."""
        total, size, dropped = order.total, options.shuffle, NOTHING
        if dealt := start.dealt.get(start.repeats):
            stretches, dropped = unpacked(dealt.stretches), unpacked(dealt.dropped)
            # Scraps are what the windows of the earlier run left. A checkpoint has to list each
            # one, so they are used up first.
            is_scrap = lengths(stretches) < size
            stages = [order.spans(stretches[is_scrap], size), order.spans(stretches[~is_scrap])]
        else:
            if stretches is None:
                stretches, dropped = stretch(*division.bounds(total)), division.dropped(total)
            if options.repeat and not len(stretches):
                # A worker without rows would end a mixture, so it reads everything as padding.
                stretches = stretch(total, 2 * total)
            stages = [order.spans(stretches, size)]
        if division.version > 1:
            # Padding comes last, because Trainer and Accelerate cut it off the end of predictions.
            padding = [span for stage in stages for span in stage if span.place >= total]
            stages = [*([span for span in s if span.place < total] for s in stages), padding]
        spans = [span for stage in stages for span in stage]
        seeds = options.seed, epoch, *(cut.number for cut in division.path)
        if options.bucket_by and options.batch_size:
            buckets = Buckets(spans, size, seeds, options.batch_size, start.short.lacks)
            return Share(spans, total, buckets, dropped)
        return Share(spans, total, Windows(stages, size, seeds) if size else None, dropped)

    def after(self, passed: int) -> Checkpoint:
        """The checkpoint after so many samples, found without reading them."""
        if not self.windows:
            return Checkpoint(rows=passed, positions=[_position(self.spans, passed)])
        window = self.windows.holding(passed)
        positions = list(map(_position, self.windows.lanes, self.windows.starts(window)))
        slot = passed - self.windows.before(window)
        return Checkpoint(rows=passed, positions=positions, window=window, slot=slot)

    def rest(self, checkpoint: Checkpoint) -> Stretches:
        """The samples that have not been handed out. Padding is not among them."""
        assert self._total is not None
        if checkpoint.lap:
            return self._dropped
        if not self.windows:
            unread = cut(stretches_of(self.spans), self._passed(checkpoint), self.size)
        elif checkpoint.due:
            unread = self.windows.rest(checkpoint.window, bits_in(checkpoint.due))
        else:
            is_due = self.windows.slots(checkpoint.window) >= checkpoint.slot + checkpoint.skip
            unread = self.windows.rest(checkpoint.window, is_due)
        return joined(below(unread, self._total), self._dropped)

    def left(self, checkpoint: Checkpoint) -> int | None:
        """The length of `rest`, or None if only listing the samples would tell it."""
        if self._total is None or self._has_padding:
            return None
        unread = 0 if checkpoint.lap else self.size - self._passed(checkpoint)
        return unread + length(self._dropped)

    def landmarks(self, checkpoint: Checkpoint) -> list[list[int]]:
        """The checkpoint's positions that have an offset, each naming a shard and not a span."""
        lanes = self.windows.lanes if self.windows else [self.spans]
        return [
            [lane[position.span].shard, *position[1:]]  # type: ignore[list-item]
            for lane, position in zip(lanes, checkpoint.positions, strict=False)
            if position.offset is not None and not checkpoint.lap
        ]

    def _passed(self, checkpoint: Checkpoint) -> int:
        """The number of samples that were handed out or skipped."""
        if self.windows:
            return self.windows.before(checkpoint.window) + checkpoint.slot
        span, sample, *_ = checkpoint.positions[0] if checkpoint.positions else Position()
        within = 0 if sample is None else sample - self.spans[span].start
        return self._before[span] + within + checkpoint.skip

    @cached_property
    def _before(self) -> list[int]:
        return list(accumulate((sample_count([span]) for span in self.spans), initial=0))

    @cached_property
    def _has_padding(self) -> bool:
        return any(span.place >= (self._total or 0) for span in self.spans)


def _position(spans: Sequence[Span], passed: int) -> Position:
    """Where reading goes on after so many samples, or a little before that if there are holes."""
    for number, span in enumerate(spans):
        if passed < sample_count([span]):
            return Position(number, span.start + passed if passed else None)
        passed -= sample_count([span])
    return Position(len(spans))


@dataclass(frozen=True)
class Epoch:
    reader: Reader
    shards: Sequence[Shard]
    share: Share

    def batches(
        self, start: Checkpoint, everything: Callable[[], Share] | None
    ) -> Generator[Batch[Checkpoint], None, Checkpoint]:
        """Reads the share as lap 0, and returns the checkpoint at the end of the epoch.

        If `everything` is given, further laps make up for the rows that were skipped. Lap 1 repeats
        rows of the share. If too few of those are readable, later laps draw on the whole epoch.
        """
        due, rows = self.share.size if everything else 0, start.rows
        end = start
        with ExitStack() as stack:
            epoch = replace(self, shards=self._with_copies(stack))
            while self.share.spans and (start.lap == 0 or rows < due):
                share = everything() if everything and start.lap > 1 else self.share
                report = self.reader.report(is_muted=start.lap > 0)
                with closing(report), closing(epoch._lap(share, start, report)) as batches:
                    for table, numbers, after in batches:
                        count = min(len(table), due - rows) if start.lap else len(table)
                        counted = partial(self._counted, after, rows)
                        yield Batch(table.slice(0, count), numbers[:count], counted)
                        del table
                        end = counted(count)
                        rows = end.rows
                        if start.lap and rows == due:
                            return end
                if start.lap > 1 and rows == start.rows and not start.positions:
                    break  # No shard has a readable row.
                start = Checkpoint(
                    start.repeats, start.dealt, start.lap + 1, rows, short=start.short
                )
        return end

    def _counted(self, after: Callable[[int], Checkpoint], before: int, rows: int) -> Checkpoint:
        checkpoint = after(rows)
        return checkpoint._replace(rows=before + rows, left=self.share.left(checkpoint))

    def _lap(
        self, share: Share, start: Checkpoint, report: Report
    ) -> Generator[Batch[Checkpoint], None, None]:
        if not share.windows:
            return self._in_order(share.spans, start, report)
        reader = replace(self.reader.divided(len(share.windows.lanes)), has_threads=False)

        def open_lane(
            spans: Sequence[Span], at: Position
        ) -> Generator[Batch[Position], None, None]:
            return reader.batches(self.shards, spans, report, at)

        batches = shuffled_batches(share.windows, start, open_lane, reader.plan)
        # Leaving a loop waits for the thread, which must therefore never wait for the network.
        is_free = all(reader.storage.free_size(self.shards[s.shard].url) for s in share.spans[:1])
        return one_ahead(batches) if is_free and self.reader.threads > 1 else batches

    def _in_order(
        self, spans: Sequence[Span], start: Checkpoint, report: Report
    ) -> Generator[Batch[Checkpoint], None, None]:
        def checkpoint(after: Callable[[int], Position], rows: int) -> Checkpoint:
            return start._replace(positions=[after(rows)])

        batches = self.reader.batches(self.shards, spans, report, *start.positions)
        with closing(batches):
            for table, numbers, after in batches:
                yield Batch(table, numbers, partial(checkpoint, after))

    def _with_copies(self, stack: ExitStack) -> list[Shard]:
        """The shards, with a plain copy of each compressed one that is read in many spans.

        Otherwise each span, here or in another worker, would decompress all that lies before it.
        """
        reader, shards = self.reader, list(self.shards)
        are_cut_up = reader.plan.order.shuffle and len(shards) < FEWEST_WHOLE_SHARDS
        for number in sorted({span.shard for span in self.share.spans if span.start}):
            shard = shards[number]
            if not (are_cut_up or (shard.count or 0) > 2 * self.share.size > 0):
                continue
            source = CurrentSources(reader.storage).source(shard.url)
            with naming(shard.url):
                index = reader.indexes.get(shard, source)
                if index.listing.compressed if index else is_compressed(source):
                    name = reader.indexes.kept_path(source)
                    index = try_scan_copy(stack, source, reader.plan.naming, shared_as=name)
                    shards[number] = replace(shard, index=index)
        return shards
