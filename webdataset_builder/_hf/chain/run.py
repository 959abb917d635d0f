"""Runs a chain that reads our shards, with our code in place of each node that we know.

The chain itself stays that of `datasets`, which can then go on shuffling and sharding it.
"""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from ..rows.values import Row
from . import buffer, tables
from .formatter import Formatter, mapped_rows
from .inlet import ShardsIterable, inlets_of, nodes_below, over, salted
from .states import Pages, Progress, Read, State, check_layout, copied, deferred
from .steps import KeepingFeatures, Step, kind_of
from .tables import interleaved

_KNOWN: dict[str, Callable[[Any, State, Read], Pages]] = {
    buffer.KIND: buffer.pages,
    "FormattedExamplesIterable": tables.formatted,
    "HorizontallyConcatenatedMultiSourcesExamplesIterable": tables.side_by_side,
    "RebatchedArrowExamplesIterable": tables.rebatched,
    "RepeatExamplesIterable": tables.repeated,
    "SelectColumnsIterable": tables.selected,
    "SkipExamplesIterable": tables.skipped,
    "StepExamplesIterable": tables.strided,
    "TakeExamplesIterable": tables.taken,
    "VerticallyConcatenatedMultiSourcesExamplesIterable": tables.concatenated,
}


class Run(KeepingFeatures):
    """Stands wherever stock's code reads from a chain of ours."""

    _state_dict: Progress

    @property
    def iter_arrow(self) -> Any:
        formatter = _formatter(self.ex_iterable)
        has_tables = self.ex_iterable.iter_arrow and (not formatter or formatter.gives_tables)
        return self._iter_arrow if has_tables else None

    def _init_state_dict(self) -> Progress:
        self._state_dict = Progress(partial(_start, self.ex_iterable))
        return self._state_dict

    def load_state_dict(self, state_dict: State | None) -> Progress:
        self._init_state_dict().update(copied(state_dict or {}))
        return self._state_dict

    def state_dict(self) -> Any:
        """Stock's interleaving takes a state at every row, and hardly one is ever saved."""
        return deferred(self._state_dict)

    def _iter_arrow(self) -> Iterator[tuple[int, pa.Table]]:
        progress = self._state_dict
        for page in _read(self.ex_iterable, progress.read()):
            progress.follow(page)
            yield 0, page.table

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        progress, formatter = self._checked_progress(), _formatter(self.ex_iterable)
        if formatter and formatter.reads_tables:
            yield from formatter.rows(progress)
            return
        if kind_of(self.ex_iterable) == buffer.KIND:
            yield from buffer.rows(_source(self.ex_iterable.ex_iterable), progress)
            return
        node = _for_stock(self.ex_iterable)
        node.load_state_dict(progress.read())
        progress.now, progress.is_stocks = partial(_live_state, node), True
        if formatter:
            yield from formatter.cast_rows(iter(node.ex_iterable))
        elif kind_of(node) in ("MappedExamplesIterable", "FilteredExamplesIterable"):
            yield from mapped_rows(node)
        else:
            yield from node

    def tensor_batches(self, size: int, drops: bool) -> Generator[Row, None, None] | None:
        """None where `datasets` is to gather our rows into batches."""
        formatter = _formatter(self.ex_iterable)
        if formatter and formatter.converts_columns:
            return formatter.tensor_batches(self._checked_progress())
        if formatter and formatter.needs_gathering:
            return formatter.gathered((row for _, row in self), size, drops)
        return None

    def _checked_progress(self) -> Progress:
        state = _fitted(self.ex_iterable, self._state_dict.read())
        if not self._state_dict.now:
            self._state_dict.clear()
            self._state_dict.update(state)
        return self._state_dict


class _Repetition(Run):
    """Stands below stock's node for `repeat`, and gives each of its passes other random crops."""

    def __init__(self, ex_iterable: Any, repeater: Any) -> None:
        super().__init__(ex_iterable)
        self._repeater = repeater

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        run = Run(salted(self.ex_iterable, self._repeater._state_dict["repeat_index"]))
        run._state_dict = self._state_dict
        return iter(run)


def _fitted(node: Any, saved: State | None) -> State:
    """The state to read a node from. Raises if another kind of node saved it."""
    start = _start(node)
    # A state of version 0.1 has only the node below a buffer, and counts rows in another order.
    if saved and kind_of(node) == buffer.KIND and "round" not in saved:
        return buffer.start(node, saved)
    if saved and "round" in start.get("tables", ()) and "round" not in saved.get("tables", ()):
        saved = {**saved, "rows": 0}
    check_layout(saved or start, start)
    return saved or start


def _read(node: Any, saved: State | None) -> Pages:
    state = _fitted(node, saved)
    if isinstance(node, ShardsIterable):
        return node.pages(state)
    if (formatter := _formatter(node)) and formatter.reads_tables:
        return formatter.tables(state)
    if _is_interleaving_rows(node):
        return interleaved(node, state, _read, _start(node)["previous_states"])
    function = tables.stepped if isinstance(node, Step) else _KNOWN.get(kind_of(node))
    if function and all(below.iter_arrow for below in nodes_below(node)):
        return function(node, state, _read)
    return _read_by_stock(node, state)


def _read_by_stock(node: Any, state: State) -> Pages:
    node = _for_stock(node)
    node.load_state_dict(state)
    for _, table in node.iter_arrow():
        if len(table):
            yield tables.whole(table, node.state_dict())


def _start(node: Any) -> State:
    if isinstance(node, Run):
        return _start(node.ex_iterable)
    if (formatter := _formatter(node)) and formatter.reads_tables:
        return formatter.start(_start(formatter.below))
    if kind_of(node) == buffer.KIND:
        return buffer.start(node, _start(node.ex_iterable))
    node = _for_stock(node)
    node._init_state_dict()
    start: State = copied(_live_state(node))
    return start


def _live_state(node: Any) -> State:
    """Stock writes None for an interleaved dataset at its start, which could not be checked."""
    state: State = node._state_dict
    if hasattr(node, "stopping_strategy"):
        pairs = zip(state["previous_states"], node.ex_iterables, strict=True)
        return state | {"previous_states": [saved or _start(below) for saved, below in pairs]}
    return state


def _for_stock(node: Any) -> Any:
    """A copy of a node for stock's code to run, which reads our chains through a `Run`."""
    twin = over(node, list(map(_source, nodes_below(node))))
    if kind_of(node) == "RepeatExamplesIterable" and isinstance(twin.ex_iterable, Run):
        twin.ex_iterable = _Repetition(node.ex_iterable, twin)
    return twin


def _source(node: Any) -> Any:
    return Run(node) if any(inlets_of(node)) else _for_stock(node)


def _formatter(node: Any) -> Formatter | None:
    is_ours = kind_of(node) == "FormattedExamplesIterable" and any(inlets_of(node))
    return Formatter(node, _read) if is_ours else None


def _is_interleaving_rows(node: Any) -> bool:
    return kind_of(node).endswith("CyclingMultiSourcesExamplesIterable") and all(
        getattr(below, "batch_size", 0) == 1 and kind_of(below).startswith("Rebatched")
        for below in node.ex_iterables
    )
