"""A stream's state: plain JSON, nested as the nodes of its chain are."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from ..._stream.resume import SavedWorker

State = dict[str, Any]
_NESTED = (dict, list)


class Page(NamedTuple):
    """A table that is not empty, and how to resume inside it."""

    table: pa.Table
    after: Callable[[int], State | None]
    """The state after so many of its rows, at least one. It is always known after the last row,
    but None before that where the rows were mixed, or come from another builder."""


Pages = Iterator[Page]
Read = Callable[[Any, State | None], Pages]
"""The pages of a node, from a state or from its start."""


class Progress(dict[str, Any]):
    """A live state, which is worked out only when `datasets` copies or pickles it.

    Its items are those of a loaded state, if any: `datasets` loads one by assigning them.
    """

    def __init__(self, start: Callable[[], State]) -> None:
        self._start = start
        self.now: Callable[[], Any] | None = None
        """Set by the loop that hands out rows."""
        self.is_stocks = False
        """Whether `now` gives the dicts of stock's nodes, which they change in place."""

    def read(self) -> State:
        return self.now() if self.now else dict(self) or self._start()

    @property
    def has_begun(self) -> bool:
        return bool(self.now or len(self))

    def follow(self, page: Page) -> None:
        """Moves past a page that is being handed out."""
        self.now = partial(page.after, len(page.table))

    def __missing__(self, key: str) -> None:
        return None

    def __bool__(self) -> bool:
        return True

    def __deepcopy__(self, _: object) -> Any:
        return copied(self.read())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (copied(self.read()),)


def copied(state: Any) -> Any:
    """Many times faster than `deepcopy`, which matters where a state is taken at every row."""
    if isinstance(state, list):
        return [copied(item) if isinstance(item, _NESTED) else item for item in state]
    while isinstance(state, Progress):
        state = state.read()
    items = state.items()
    return {key: copied(item) if isinstance(item, _NESTED) else item for key, item in items}


def deferred(state: Any) -> Any:
    """A copy of a state, in which our positions are still not worked out."""
    if isinstance(state, Progress):
        return Progress(state.now) if state.now and not state.is_stocks else deferred(state.read())
    if isinstance(state, dict):
        return {key: deferred(v) if isinstance(v, _NESTED) else v for key, v in state.items()}
    return list(map(deferred, state)) if isinstance(state, list) else state


def check_layout(saved: State, start: State) -> None:
    """Refuses a state that another kind of node saved. An inlet checks its own."""
    if _is_of_inlet(saved) and _is_of_inlet(start):
        return
    lists = [key for key in ("ex_iterables", "previous_states") if key in start]
    is_alike = saved.keys() == start.keys() and saved.get("type") == start.get("type")
    if not is_alike or any(len(saved[key]) != len(start[key]) for key in lists):
        raise ValueError(
            "The state was saved by another builder, or with other steps after loading. "
            "Build the dataset as it was built then, or start the epoch anew."
        )


def inlet_states(state: Any) -> list[State | None]:
    """The states of our inlets inside a dataset's state, in the order of the chain.

    Each resumes right after the rows that the dataset had handed out. Only steps that hold rows
    back make it inexact: a batched `map` repeats its batch, and a shuffle buffer is lost. The first
    release wrote None for a dataset of a mixture that had not started.
    """
    if isinstance(state, list):
        return [found for item in state for found in (inlet_states(item) if item else [None])]
    if not isinstance(state, dict):
        return []
    if _is_of_inlet(state):
        return [state]
    keys = "previous_state", "previous_states", "examples_iterable", "ex_iterables", "tables"
    below = next((state[key] for key in keys if state.get(key)), None)
    if isinstance(below, dict) and below.get("version") == 1:
        # The first release counted here the rows that it had handed out since that checkpoint.
        rows = state.get("rows", 0) + state.get("num_chunks_since_previous_state", 0)
        return [{**below, "rows": below["rows"] + rows}]
    return inlet_states(below)


def _is_of_inlet(state: State) -> bool:
    return "version" in state


# The steps that count rows or passes, by the key under which their state keeps that count.
_COUNTING_STEPS = {
    "skipped": "`skip`",
    "taken": "`take`",
    "repeat_index": "`repeat()`",
    "stepped": "a `split_dataset_by_node` that takes every n-th row",
}


def saved_workers(states: Sequence[Mapping[str, Any]] | None) -> list[list[SavedWorker]]:
    """The workers of each process."""
    processes = []
    for number, state in enumerate(states or ()):
        if state.get("_steps_since_snapshot"):
            raise ValueError(
                f"resume[{number}] was saved between two snapshots of its workers, so its last "
                "batches would come again. Leave `snapshot_every_n_steps` at 1, or save at a "
                "multiple of it."
            )
        processes.append(list(map(_worker, _dataset_states(state))))
        if not processes[-1]:
            raise ValueError(
                f"resume[{number}] is not the `state_dict()` of a stream or of a StatefulDataLoader"
            )
    return processes


def _dataset_states(state: Any) -> Iterator[Mapping[str, Any]]:
    """A loader's state holds that of its dataset, or one for each of its workers."""
    if isinstance(state, Mapping) and state.keys() >= {"examples_iterable", "epoch"}:
        yield state
    elif isinstance(state, Mapping):
        for key in sorted(state, key=lambda key: (len(str(key)), str(key))):
            yield from _dataset_states(state[key])


def _worker(state: Mapping[str, Any]) -> SavedWorker:
    chain = state["examples_iterable"]
    if step := next(_counting_steps(chain), None):
        raise ValueError(
            f"resume holds a stream that went through {step}, which would count anew and so pick "
            "other rows. Resume it with load_state_dict, on the same number of ranks and workers."
        )
    return SavedWorker(state["epoch"], inlet_states(chain) if chain else [None])


def _counting_steps(state: Any) -> Iterator[str]:
    """The steps in a chain's state that count the rows of our streams."""
    if isinstance(state, dict):
        if "version" in state:  # This is a stream's own state, below all steps.
            return
        for key, step in _COUNTING_STEPS.items():
            if key in state and inlet_states(state.get("examples_iterable")):
                yield step
    for below in state.values() if isinstance(state, dict) else state or ():
        if isinstance(below, dict | list):
            yield from _counting_steps(below)
