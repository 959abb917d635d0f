"""Finds a stream's workers in the states of an earlier run, and checks that none is absent."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from .._order.epoch import Division, Span
from .resume import Worker
from .state.checkpoint import check_version
from .state.identity import Identity, division_digest, require_equal

State = Mapping[str, Any]
Cuts = tuple[tuple[int, int], ...]

EVERY_RANK = "Pass the state of every rank once, all saved at the same step"


class SavedWorker(NamedTuple):
    """What one DataLoader worker saved, or a process that has none."""

    epoch: int
    streams: Sequence[State | None]
    """The state of each stream that it mixes. Version 1 has None for one that had not started."""


def own_workers(
    processes: Sequence[Sequence[SavedWorker]], identity: Identity, shard_count: int, repeat: bool
) -> tuple[list[Worker], int]:
    """The saved workers of the stream that has this `identity`, and their epoch."""
    workers: list[Worker] = []
    epochs: dict[int, int] = {}
    unstarted = 0
    for number, process in enumerate(processes):
        found = []
        for index, (epoch, streams) in enumerate(process):
            if state := _own(streams, identity):
                require_equal(state, {"repeat": repeat})
                # Version 1 left the epoch at 0 unless it shuffled.
                epoch = state["epoch"] if state["version"] > 1 or state["shuffle"] else epoch
                guesses = _guesses(number, len(processes), index, len(process))
                found.append(_worker(state, guesses, epoch, shard_count))
            unstarted += not state
            epochs.setdefault(epoch, number)
        # A worker for which no shard was left never cut its share.
        depth = max((len(worker.division.cuts) for worker in found), default=0)
        workers += [worker for worker in found if len(worker.division.cuts) == depth]
    if len(epochs) > 1:
        (first, one), (second, other), *_ = epochs.items()
        cause = f"resume[{one}] is of epoch {first}, but resume[{other}] is of epoch {second}"
        raise ValueError(f"{cause}. {EVERY_RANK}.")
    if not workers:
        return [Worker(Division())], min(epochs)
    absent = list(_absent([worker.division for worker in workers], 0))
    if absent and (len(absent) > unstarted or len(processes) < absent[0].world_size):
        raise ValueError(f"resume has no state for {_described(absent[0].path)}. {EVERY_RANK}.")
    if absent and workers[0].listed is not None:
        listed = set(range(shard_count)).difference(*(worker.listed or () for worker in workers))
        return [*workers, Worker(absent[0], None, sorted(listed))], min(epochs)
    return workers + [Worker(division) for division in absent], min(epochs)


def cuts_text(cuts: Cuts) -> str:
    return " ".join(f"{index}/{shares}" for index, shares in cuts)


def _own(streams: Sequence[State | None], identity: Identity) -> State | None:
    own, errors = [], []
    for state in filter(None, streams):
        try:
            check_version(state)
            identity.check(state)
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
    if not own and None not in streams:
        raise errors[0] if errors else ValueError("resume holds no state of this package's streams")
    return own[0] if own else None


def _worker(state: State, guesses: Iterator[Cuts], epoch: int, shard_count: int) -> Worker:
    division = Division(state["rank"], state["world_size"], state["remainder"])
    is_planned = state["shuffle"] or state["world_size"] > 1
    if state["version"] > 1:
        pairs = (pair.split("/") for pair in state["cuts"].split())
        division = division._replace(cuts=tuple((int(a), int(b)) for a, b in pairs))
        if is_planned:
            return Worker(division, state)
        guesses = iter([division.cuts])
    # The state has only a digest of its cuts or its shards, so the likely ones are tried in turn.
    for cuts in guesses:
        if is_planned and state["division"] == division_digest((), cuts):
            return Worker(division._replace(cuts=cuts), state)
        for listed in () if is_planned else _listings(shard_count, cuts, epoch):
            if state["division"] == division_digest(list(map(Span, listed)), ()):
                return Worker(division._replace(cuts=cuts), state, listed)
    raise ValueError(
        "resume holds a stream whose shards were reordered or cut by a step such as `shuffle()` or "
        "`reshard()`. Resume it with load_state_dict, on the same number of ranks and workers."
    )


def _guesses(process: int, processes: int, worker: int, workers: int) -> Iterator[Cuts]:
    """The cuts that a worker may have had, which version 1 does not state."""
    nodes = [((node, processes),) for node in (process, *range(processes))]
    of_worker = [((worker, count),) for count in range(workers, worker, -1)]
    yield from (first + second for first in ((), *nodes) for second in (*of_worker, ()))


def _listings(shard_count: int, cuts: Cuts, epoch: int) -> Iterator[list[int]]:
    """`datasets` cuts a list of shards in either of two ways, and reorders it for each epoch."""
    for moment, ways in product(range(len(cuts) + 2), product((False, True), repeat=len(cuts))):
        listed = np.arange(shard_count)
        for number in range(len(cuts) + 1):
            if epoch and number == moment:
                np.random.default_rng(epoch).shuffle(listed)
            if number < len(cuts):
                index, shares = cuts[number]
                listed = (
                    np.array_split(listed, shares)[index] if ways[number] else listed[index::shares]
                )
        yield listed.tolist()


def _absent(divisions: list[Division], depth: int) -> Iterator[Division]:
    """The shares that `divisions` leave uncovered. Their paths share the first `depth` steps."""
    first = divisions[0]
    if any(len(division.path) == depth for division in divisions):
        if len(divisions) > 1:
            raise ValueError(f"resume has {_described(first.path[:depth])} twice. {EVERY_RANK}.")
        return
    by_index: dict[int, list[Division]] = {}
    shares = first.path[depth][1]
    for division in divisions:
        index, count = division.path[depth]
        if (count, division.remainder) != (shares, first.remainder):
            cause = f"resume has both {_described(first.path)} and {_described(division.path)}"
            raise ValueError(f"{cause}, which are of different runs. {EVERY_RANK}.")
        by_index.setdefault(index, []).append(division)
    for index in range(shares):
        if index in by_index:
            yield from _absent(by_index[index], depth + 1)
        elif depth:
            yield first._replace(cuts=(*first.cuts[: depth - 1], (index, shares)))
        else:
            yield first._replace(rank=index, cuts=())


def _described(path: Cuts) -> str:
    (rank, world_size), *cuts = path
    if world_size == 1 and cuts and cuts[0][1] > 1:
        (rank, world_size), *cuts = cuts
        return ", ".join([f"rank or worker {rank} of {world_size}", *map(_worker_text, cuts)])
    return ", ".join([f"rank {rank} of {world_size}", *map(_worker_text, cuts)])


def _worker_text(cut: tuple[int, int]) -> str:
    return f"worker {cut[0]} of {cut[1]}"
