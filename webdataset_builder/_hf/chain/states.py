"""A stream's state. That of its chain is plain JSON, nested as the nodes are."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from ..._stream.checkpoint import STATE_VERSION, check_version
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


class Beginning(NamedTuple):
    """Where a pass begins. A dataset hands its own on to those that are derived from it."""

    epoch: int = 0
    chain: str = "null"
    """The state that was loaded, as text."""
    resumes: bool = True
    """False once the loaded state, or the `resume` option, has been used."""
    nodes: int = 1
    """The number among which `split_dataset_by_node` has split the dataset."""

    def as_state(self) -> State:
        """The chain's part is one value, so that the keys never change. PyTorch's distributed
        checkpoints load only the keys that a fresh state has, and take each from any rank."""
        chain = _with_checksum(self.chain)
        return {"version": STATE_VERSION, "epoch": self.epoch, "examples_iterable": chain}

    @staticmethod
    def of_state(state: Any) -> "Beginning":
        if not _is_of_dataset(state):
            raise ValueError(
                f"This is not the `state_dict()` of a stream: {state!r:.200}. That of a "
                "StatefulDataLoader goes to the loader's own `load_state_dict`."
            )
        check_version({"version": STATE_VERSION, **state})
        chain = state["examples_iterable"]
        if not isinstance(chain, str):
            # A state of version 0.1 holds a dict here, or None for a worker that had not started.
            return Beginning(int(state["epoch"]), as_text(chain or {}))
        if chain != _with_checksum(text := chain.partition(" ")[2]):
            raise ValueError("The state is damaged, or was edited. Load an earlier checkpoint.")
        return Beginning(int(state["epoch"]), text)

    @property
    def is_in_first_order(self) -> bool:
        state = json.loads(self.chain)
        return state == {} or any(s and s["order_version"] == 1 for s in inlet_states(state))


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


def as_text(state: Any) -> str:
    return json.dumps(state and copied(state), default=lambda number: number.tolist())


def _with_checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x} {text}"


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
    is_alike = saved.keys() == start.keys()
    is_alike &= all(saved.get(key) == start.get(key) for key in ("type", "size"))
    if not is_alike or any(len(saved[key]) != len(start[key]) for key in lists):
        raise ValueError(
            "The state was saved by another builder, or with other steps after loading. "
            "Build the dataset as it was built then, and load the state after the last step."
        )


def inlet_states(state: Any) -> list[State | None]:
    """The states of our inlets inside a dataset's state, in the order of the chain.

    Each resumes right after the rows that the dataset had handed out. Only steps that hold rows
    back make it inexact, such as a batched `map`. None stands for one that had not started.
    """
    if isinstance(state, list):
        return [found for item in state for found in (inlet_states(item) if item else [None])]
    if not isinstance(state, dict):
        return []
    if _is_of_inlet(state):
        return [state]
    keys = "previous_state", "previous_states", "examples_iterable", "ex_iterables", "tables"
    below = next((state[key] for key in keys if state.get(key)), None)
    rows = state.get("rows", 0) + state.get("num_chunks_since_previous_state", 0)
    if rows and isinstance(below, dict) and _is_of_inlet(below):
        return [{**below, "rows_since": rows}]
    return inlet_states(below)


def _is_of_inlet(state: State) -> bool:
    return "order_version" in state


def _is_of_dataset(state: Any) -> bool:
    return isinstance(state, Mapping) and state.keys() >= {"examples_iterable", "epoch"}


# The `resume` option

# The steps that count rows or passes, by the key under which their state keeps that count.
_COUNTING_STEPS = {
    "skipped": "`skip`",
    "taken": "`take`",
    "round": "the method `shuffle()`",
    "repeat_index": "`repeat()`",
    "stepped": "a `split_dataset_by_node` that takes every n-th row",
}


def saved_workers(states: Sequence[Mapping[str, Any]] | None) -> list[list[SavedWorker]]:
    """The workers of each process."""
    processes = []
    for number, state in enumerate(states or ()):
        processes.append(list(map(_worker, _dataset_states(state, f"resume[{number}]"))))
        if not processes[-1]:
            raise ValueError(
                f"resume[{number}] is not the `state_dict()` of a stream or of a StatefulDataLoader"
            )
    return processes


def _dataset_states(state: Any, name: str) -> Iterator[Beginning]:
    """A loader's state holds that of its dataset, or one for each of its workers."""
    if _is_of_dataset(state):
        yield Beginning.of_state(state)
    elif isinstance(state, Mapping):
        if state.get("_steps_since_snapshot"):
            raise ValueError(
                f"{name} was saved between two snapshots of its workers, so its last batches would "
                "come again. Leave `snapshot_every_n_steps` at 1, or save at a multiple of it."
            )
        for key in sorted(state, key=lambda key: (len(str(key)), str(key))):
            yield from _dataset_states(state[key], name)
    elif isinstance(state, list | tuple):
        for item in state:
            yield from _dataset_states(item, name)


def _worker(saved: Beginning) -> SavedWorker:
    chain = json.loads(saved.chain)
    if step := next(_counting_steps(chain), None):
        raise ValueError(
            f"resume holds a stream that went through {step}, which would count anew and so pick "
            "other rows. Resume it with load_state_dict, on the same number of ranks and workers."
        )
    return SavedWorker(saved.epoch, inlet_states(chain) if chain else [None])


def _counting_steps(state: Any) -> Iterator[str]:
    """The steps in a chain's state that count the rows of our streams."""
    if isinstance(state, dict):
        if _is_of_inlet(state):
            yield from ["`take` or `skip`"] if state.get("parts") else []
            return
        for key, step in _COUNTING_STEPS.items():
            if key in state and inlet_states(state.get("examples_iterable")):
                yield step
    for below in state.values() if isinstance(state, dict) else state or ():
        if isinstance(below, _NESTED):
            yield from _counting_steps(below)
