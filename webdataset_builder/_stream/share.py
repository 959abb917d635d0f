"""A worker's share of one epoch: the spans that it reads, and those that a checkpoint leaves."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

from .._index.shard import Position
from .._order.epoch import Division, Order, Span, sample_count, stretches_of
from .._order.stretches import NOTHING, Stretches, below, cut, joined, length, lengths, stretch
from .._order.windows import Windows
from .._plan.plan import Ordering
from .._tar.buffers import Ints
from .state.checkpoint import Checkpoint, Dealt, unpacked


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
        order: Order, epoch: int, division: Division, options: Ordering, dealt: Dealt | None = None
    ) -> "Share":
        total, size = order.total, options.shuffle
        if dealt:
            stretches, dropped = unpacked(dealt.stretches), unpacked(dealt.dropped)
            is_scrap = lengths(stretches) < size
            spans, scraps = (
                order.spans(stretches[~is_scrap]),
                order.spans(stretches[is_scrap], size),
            )
        else:
            stretches, dropped = stretch(*division.bounds(total)), division.dropped(total)
            if options.repeat and not len(stretches):
                # A worker without rows would end a mixture, so it reads everything as padding.
                stretches = stretch(total, 2 * total)
            spans, scraps = order.spans(stretches), []
        windows = _windows(spans, scraps, epoch, division, options)
        return Share([*scraps, *spans], total, windows, dropped)

    @staticmethod
    def everything(order: Order, epoch: int, division: Division, options: Ordering) -> "Share":
        spans = order.spans(stretch(0, order.total))
        return Share(spans, order.total, _windows(spans, [], epoch, division, options))

    def rest(self, checkpoint: Checkpoint) -> Stretches:
        """The samples that have not been handed out. Padding is not among them."""
        assert self._total is not None
        if checkpoint.lap:
            return self._dropped
        if self.windows:
            unread = self.windows.rest(checkpoint.window, checkpoint.slot + checkpoint.skip)
        else:
            unread = cut(stretches_of(self.spans), self._passed(checkpoint), self.size)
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
            return sum(self.windows.starts(checkpoint.window)) + checkpoint.slot
        span, sample, *_ = checkpoint.positions[0] if checkpoint.positions else Position()
        within = 0 if sample is None else sample - self.spans[span].start
        return self._before[span] + within + checkpoint.skip

    @cached_property
    def _before(self) -> list[int]:
        return list(accumulate((sample_count([span]) for span in self.spans), initial=0))

    @cached_property
    def _has_padding(self) -> bool:
        return any(span.place >= (self._total or 0) for span in self.spans)


def _windows(
    spans: list[Span], scraps: list[Span], epoch: int, division: Division, options: Ordering
) -> Windows | None:
    seeds = options.seed, epoch, *(index for index, _ in division.path)
    return Windows(spans, options.shuffle, seeds, scraps) if options.shuffle else None
