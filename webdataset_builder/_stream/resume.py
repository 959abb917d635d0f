"""The `resume` option: deals anew what the workers of an earlier run had not handed out.

The samples that the earlier workers left are laid end to end, and divided as the shards of an epoch
are. A new worker lists the samples of only those few earlier workers that its share draws on.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

import numpy as np

from .._index.shard import Shard, bears_stamp, changed_since_saved
from .._order.epoch import Cut, Division, Order, Span
from .._order.stretches import Stretches, joined, length, portion, stretch
from .._plan.plan import Ordering
from .._storage.storage import Storage
from .checkpoint import (
    START,
    Checkpoint,
    Dealt,
    Identity,
    State,
    cuts_in,
    division_digest,
    division_in,
    packed,
    require_equal,
    upgraded,
)
from .share import Share, order_of

Cuts = tuple[Cut, ...]

EVERY_RANK = "Pass the state of every rank, all saved at the same step"


class Worker(NamedTuple):
    """A worker of the earlier run."""

    division: Division
    state: State | None = None
    """None for one that had not started."""
    listed: Sequence[int] | None = None
    """Its shards, if its stream was not planned."""

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint.of_json(self.state["checkpoint"]) if self.state else START

    @property
    def outline(self) -> Checkpoint:
        """Without the positions, which take most of the time to parse for thousands of workers."""
        fields = self.state and {**self.state["checkpoint"], "positions": ()}
        return Checkpoint.of_json(fields) if fields else START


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
        return division.size(self._rests[min(self._rests)].total)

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
        start = Checkpoint(repeats, {repeats: dealt})
        spans = Share.planned(order, self.epoch + repeats, division, self._options, start).spans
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
        checkpoint, order = worker.checkpoint, self._orders[repeats]
        if repeats != checkpoint.repeats:
            checkpoint = Checkpoint(repeats, checkpoint.dealt)
        if repeats in checkpoint.dealt or worker.listed is None:
            epoch, division = self.epoch + repeats, worker.division
            return Share.planned(order, epoch, division, self._options, checkpoint), checkpoint
        spans = [Span(n, 0, int(self._counts[n]), self._firsts[n]) for n in worker.listed]
        return Share(spans, order.total), checkpoint

    @cached_property
    def _firsts(self) -> list[int]:
        firsts: list[int] = (self._counts.cumsum() - self._counts).tolist()
        return firsts


class SavedWorker(NamedTuple):
    """What one DataLoader worker saved, or a process that has none."""

    epoch: int
    streams: Sequence[State | None]
    """The state of each stream that it mixes. It may be None for one that had not started."""


def own_workers(
    processes: Sequence[Sequence[SavedWorker]], identity: Identity, shard_count: int, repeat: bool
) -> tuple[list[Worker], int]:
    """The saved workers of the stream that has this `identity`, and their epoch."""
    by_division: dict[Division, Worker] = {}
    epochs: dict[int, int] = {}
    unstarted = 0
    for number, process in enumerate(processes):
        found = []
        for index, saved in enumerate(process):
            if state := _own(saved, identity):
                require_equal(state, {"repeat": repeat})
                guesses = _guesses(number, len(processes), index, len(process))
                found.append(_worker(state, guesses, shard_count))
            unstarted += not state
            epochs.setdefault(state["epoch"] if state else saved.epoch, number)
        # A worker for which no shard was left never cut its share.
        depth = max((len(worker.division.cuts) for worker in found), default=0)
        for worker in (worker for worker in found if len(worker.division.cuts) == depth):
            # The processes of a tensor-parallel group read one share, and save equal states.
            if by_division.setdefault(worker.division, worker) != worker:
                raise _twice(worker.division.path)
    if len(epochs) > 1:
        (first, one), (second, other), *_ = epochs.items()
        cause = f"resume[{one}] is of epoch {first}, but resume[{other}] is of epoch {second}"
        raise ValueError(f"{cause}. {EVERY_RANK}.")
    if not (workers := list(by_division.values())):
        return [Worker(Division())], min(epochs)
    absent = list(_absent(list(by_division), 0))
    if absent and (len(absent) > unstarted or len(processes) < absent[0].world_size):
        raise ValueError(f"resume has no state for {_described(absent[0].path)}. {EVERY_RANK}.")
    if absent and workers[0].listed is not None:
        listed = set(range(shard_count)).difference(*(worker.listed or () for worker in workers))
        return [*workers, Worker(absent[0], None, sorted(listed))], min(epochs)
    return workers + [Worker(division) for division in absent], min(epochs)


def _own(saved: SavedWorker, identity: Identity) -> State | None:
    own, errors = [], []
    for given in filter(None, saved.streams):
        try:
            identity.check(state := upgraded(given, identity, saved.epoch))
        except ValueError as error:
            errors.append(error)
        else:
            own.append(state)
    if len(own) > 1:
        raise ValueError(
            "resume holds several streams of these shards with the same options, which cannot be "
            "told apart. Give each stream of a mixture its own `seed`, and use the `shuffle` "
            "option in place of `.shuffle()`, which cuts a stream into several."
        )
    if not own and None not in saved.streams:
        raise errors[0] if errors else ValueError("resume holds no state of this package's streams")
    return own[0] if own else None


def _worker(state: State, guesses: Iterator[Cuts], shard_count: int) -> Worker:
    """Finds a worker's shards, and its cuts if the state lacks them, by matching their digest."""
    is_planned = state["shuffle"] or state["world_size"] > 1
    for cuts in guesses if state["cuts"] is None else [cuts_in(state["cuts"])]:
        division = division_in(state, cuts)
        if state["division"] == division_digest((), cuts):
            return Worker(division, state)
        for listed in () if is_planned else _listings(shard_count, cuts, state["epoch"]):
            if state["division"] == division_digest(list(map(Span, listed)), ()):
                return Worker(division, state, listed)
    raise ValueError(
        "resume holds a stream whose shards were reordered or cut by a step such as `shuffle()` or "
        "`reshard()`. Resume it with load_state_dict, on the same number of ranks and workers."
    )


def _guesses(process: int, processes: int, worker: int, workers: int) -> Iterator[Cuts]:
    """The cuts that a worker may have had, the most likely first."""
    nodes = [(Cut(node, processes),) for node in (process, *range(processes))]
    of_worker = [(Cut(worker, count),) for count in range(workers, worker, -1)]
    yield from (first + second for first in ((), *nodes) for second in (*of_worker, ()))


def _listings(shard_count: int, cuts: Cuts, epoch: int) -> Iterator[list[int]]:
    """`datasets` cuts a list of shards in either of two ways, and reorders it for each epoch."""
    for moment, ways in product(range(len(cuts) + 2), product((False, True), repeat=len(cuts))):
        listed = np.arange(shard_count)
        for number in range(len(cuts) + 1):
            if epoch and number == moment:
                np.random.default_rng(epoch).shuffle(listed)
            if number < len(cuts):
                index, shares, _ = cuts[number]
                listed = (
                    np.array_split(listed, shares)[index] if ways[number] else listed[index::shares]
                )
        yield listed.tolist()


def _absent(divisions: list[Division], depth: int) -> Iterator[Division]:
    """The shares that `divisions` leave uncovered. Their paths share the first `depth` steps."""
    first = divisions[0]
    if any(len(division.path) == depth for division in divisions):
        if len(divisions) > 1:
            raise _twice(first.path[:depth])
        return
    by_number: dict[int, list[Division]] = {}
    cut = first.path[depth]
    for division in divisions:
        if (division.path[depth][1:], division.remainder) != (cut[1:], first.remainder):
            cause = f"resume has both {_described(first.path)} and {_described(division.path)}"
            raise ValueError(f"{cause}, which are of different runs. {EVERY_RANK}.")
        by_number.setdefault(division.path[depth].number, []).append(division)
    for number in range(cut.shares):
        if number in by_number:
            yield from _absent(by_number[number], depth + 1)
        elif depth:
            yield first._replace(cuts=(*first.cuts[: depth - 1], cut._replace(number=number)))
        else:
            yield first._replace(rank=number, cuts=())


def _twice(path: Cuts) -> ValueError:
    return ValueError(f"resume has {_described(path)} twice, at different steps. {EVERY_RANK}.")


def _described(path: Cuts) -> str:
    names = ["rank", *["worker"] * len(path)]
    if path[0].shares == 1 and path[1:] and path[1].shares > 1:
        path, names[0] = path[1:], "rank or worker"
    pairs = zip(names, path, strict=False)
    return ", ".join(f"{name} {cut.number} of {cut.shares}" for name, cut in pairs)
