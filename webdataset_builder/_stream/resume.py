"""Deals anew what the workers of an earlier run had not handed out, for any number of workers.

The samples that the earlier workers left are laid end to end, and divided as the shards of an epoch
are. A new worker lists the samples of only those few earlier workers that its share draws on.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .._index.shard import Shard, bears_stamp, changed_since_saved
from .._order.epoch import Division, Order, Span
from .._order.stretches import Stretches, joined, length, portion, stretch
from .._plan.plan import Ordering
from .._storage.storage import Storage
from .share import Share, order_of
from .state.checkpoint import Checkpoint, Dealt, checkpoint_in, packed


class Worker(NamedTuple):
    """A worker of the earlier run."""

    division: Division
    state: Mapping[str, Any] | None = None
    """None for one that had not started."""
    listed: Sequence[int] | None = None
    """Its shards, if its stream was not planned."""

    @property
    def checkpoint(self) -> Checkpoint:
        return checkpoint_in(self.state) if self.state else Checkpoint()

    @property
    def outline(self) -> Checkpoint:
        """Without the positions, which take most of the time to parse for thousands of workers."""
        if not self.state or self.state["version"] == 1:
            return self.checkpoint
        fields = {**self.state["checkpoint"], "positions": ()}
        return checkpoint_in({"version": self.state["version"], "checkpoint": fields})


class EarlierRun:
    def __init__(
        self, workers: Sequence[Worker], epoch: int, shards: Sequence[Shard], options: Ordering
    ) -> None:
        self.epoch = epoch
        self._workers = sorted(workers, key=lambda worker: worker.division.path)
        self._shards, self._options = shards, options
        self._counts = np.array([shard.count for shard in shards], np.int64)
        # The workers of an endless stream need not be in the same epoch.
        outlines = [worker.outline for worker in self._workers]
        reached = [n for outline in outlines for n in (outline.repeats, *outline.dealt)]
        self._orders = {
            repeats: order_of(self._counts, options, epoch + repeats)
            for repeats in range(min(reached), max(reached) + 1)
        }
        self._rests = {
            repeats: Order(
                np.array(list(map(partial(self._left, repeats), self._workers, outlines)))
            )
            for repeats in self._orders
        }

    def check_stamps(self, storage: Storage) -> None:
        """Checks the shard that each worker of a stream that was not planned had stopped in.

        Such a state knows remote shards only by their names, which many datasets have in common.
        """
        for worker in self._workers:
            listed = worker.listed
            if not listed or (checkpoint := worker.checkpoint).repeats in checkpoint.dealt:
                continue
            for position in checkpoint.positions:
                if position.stamp is not None:
                    url = self._shards[listed[position.span]].url
                    if not bears_stamp(storage.source(url), position.stamp):
                        raise changed_since_saved(url)

    def size(self, division: Division) -> int:
        """The number of rows that a worker has left in the epoch."""
        return length(stretch(*division.bounds(self._rests[min(self._rests)].total)))

    def start(self, division: Division) -> Checkpoint:
        dealt = {repeats: self._dealt(division, repeats) for repeats in self._orders}
        return Checkpoint(min(dealt), dealt)

    def _dealt(self, division: Division, repeats: int) -> Dealt:
        rests, order = self._rests[repeats], self._orders[repeats]
        landmarks: list[Sequence[int]] = []

        def drawn(places: Stretches) -> Stretches:
            portions = []
            for number, start, stop, place, _ in rests.spans(places):
                worker = self._workers[number]
                share, checkpoint = self._share(worker, repeats)
                own = portion(share.rest(checkpoint), start, stop or 0, self._options.shuffle)
                # Padding is stored as places past the end of the epoch.
                portions.append(own + order.total * (place >= rests.total))
                landmarks.extend(share.landmarks(checkpoint))
                if dealt := worker.outline.dealt.get(repeats):
                    landmarks.extend(dealt.landmarks)
            return joined(*portions)

        stretches = drawn(stretch(*division.bounds(rests.total)))
        dropped = drawn(division.dropped(rests.total))
        dealt = Dealt(packed(stretches), packed(dropped), [])
        spans = Share.planned(order, self.epoch + repeats, division, self._options, dealt).spans
        return dealt._replace(landmarks=self._useful(landmarks, spans))

    def _useful(self, landmarks: list[Sequence[int]], spans: Sequence[Span]) -> list[list[int]]:
        """For each span of a shard that has no index, the last landmark before the span."""
        by_shard: dict[int, list[Sequence[int]]] = {}
        for landmark in sorted(landmarks, key=lambda landmark: landmark[1]):
            by_shard.setdefault(landmark[0], []).append(landmark)
        useful = {}
        for span in spans:
            before = [mark for mark in by_shard.get(span.shard, ()) if mark[1] <= span.start]
            if before and not self._shards[span.shard].has_index:
                useful[span.shard, before[-1][1]] = list(before[-1])
        return list(useful.values())

    def _left(self, repeats: int, worker: Worker, outline: Checkpoint) -> int:
        if repeats < outline.repeats:
            return 0
        if repeats == outline.repeats and outline.left is not None:
            return outline.left
        share, checkpoint = self._share(worker, repeats)
        return length(share.rest(checkpoint))

    def _share(self, worker: Worker, repeats: int) -> tuple[Share, Checkpoint]:
        checkpoint = worker.checkpoint
        order, dealt = self._orders[repeats], checkpoint.dealt.get(repeats)
        checkpoint = checkpoint if repeats == checkpoint.repeats else Checkpoint()
        if dealt or worker.listed is None:
            epoch = self.epoch + repeats
            return Share.planned(order, epoch, worker.division, self._options, dealt), checkpoint
        spans = [Span(n, 0, int(self._counts[n]), self._firsts[n]) for n in worker.listed]
        return Share(spans, order.total), checkpoint

    @cached_property
    def _firsts(self) -> list[int]:
        firsts: list[int] = (self._counts.cumsum() - self._counts).tolist()
        return firsts
