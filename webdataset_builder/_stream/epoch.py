"""One worker's batches of one epoch."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from .. import _sizes
from .._errors import naming
from .._index.scan import is_compressed, try_scan_copy
from .._index.shard import Position, Shard
from .._order.epoch import FEWEST_WHOLE_SHARDS, Span
from .._reader.batch import Batch
from .._reader.reader import Reader
from .._reader.report import Report
from .._storage.storage import CurrentSources
from .._threads import one_ahead
from .share import Share
from .shuffle import shuffled_batches
from .state.checkpoint import Checkpoint


@dataclass(frozen=True)
class Epoch:
    reader: Reader
    shards: Sequence[Shard]
    share: Share

    def batches(
        self, start: Checkpoint, everything: Callable[[], Share] | None
    ) -> Generator[Batch[Checkpoint], None, int]:
        """Reads the share as lap 0, and returns the number of rows in the epoch.

        If `everything` is given, further laps make up for the rows that were skipped. Lap 1 repeats
        rows of the share. If too few of those are readable, later laps draw on the whole epoch.
        """
        due, rows = self.share.size if everything else 0, start.rows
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
                        rows += count
                        if start.lap and rows == due:
                            return rows
                if start.lap > 1 and rows == start.rows and not start.positions:
                    break  # No shard has a readable row.
                start = Checkpoint(start.repeats, start.dealt, start.lap + 1, rows)
        return rows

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

        batches = shuffled_batches(share.windows, start, open_lane, _sizes.STEP)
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
