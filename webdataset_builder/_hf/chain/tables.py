"""What the nodes of `datasets` do to tables, redone so that a state is known after every row.

Stock's nodes keep their state by whole tables. Each function here gives the rows of one kind of
node, and states in its layout. It reads the nodes below through `read`.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, count, zip_longest
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..._columns.encode import take_each
from ..._columns.late import late_columns, with_late
from ..rows.casts import cast_table
from ..rows.decoding import BYTES_AT_ONCE, ROWS_AT_ONCE
from ..rows.late import declared_table
from ..rows.values import without_context
from .inlet import salted
from .states import Page, Pages, Read, State

Nest = Callable[[State, int], State]
"""A node's state, from that of the node below and a number of rows."""


def stepped(node: Any, state: State, read: Read) -> Pages:
    """For our own `Step`s."""
    for page in read(node.ex_iterable, state):
        table, rows = node.apply(page.table)
        if len(table):
            yield Page(table, page.after if rows is None else partial(_after_kept, page, rows))


def selected(node: Any, state: State, read: Read) -> Pages:
    for table, after in read(node.ex_iterable, state):
        late = {n: column for n, column in late_columns(table).items() if n in node.column_names}
        yield Page(with_late(table.select(node.column_names), late), after)


def formatted(node: Any, state: State, read: Read) -> Pages:
    """This node stands wherever tables go to a user."""
    for table, after in cast(read(node.ex_iterable, state), node.features):
        yield Page(without_context(declared_table(table)), after)


def cast(pages: Pages, features: Any, for_rows: bool = False) -> Pages:
    schema = features and features.arrow_schema
    for table, after in pages:
        yield Page(cast_table(table, features, schema, for_rows) if features else table, after)


def skipped(node: Any, state: State, read: Read) -> Pages:
    def rows(done: int, length: int) -> range:
        return range(node.n - done, length)

    return _counted(node, state, read, "skipped", rows, partial(min, node.n))


def taken(node: Any, state: State, read: Read) -> Pages:
    def rows(done: int, length: int) -> range:
        return range(min(length, node.n - done))

    if state["taken"] < node.n:
        for page in _counted(node, state, read, "taken", rows, partial(min, node.n)):
            yield page
            if end_of(page)["taken"] == node.n:
                return


def strided(node: Any, state: State, read: Read) -> Pages:
    def rows(done: int, length: int) -> range:
        return range((node.offset - done) % node.step, length, node.step)

    return _counted(node, state, read, "stepped", rows, lambda done: done % node.step)


def _counted(
    node: Any,
    state: State,
    read: Read,
    counter: str,
    rows_of: Callable[[int, int], range],
    bounded: Callable[[int], int],
) -> Pages:
    """For a node that picks rows by their number. `counter` is where its state counts them."""

    def nest(done: int, below: State, rows: int) -> State:
        return {**state, "examples_iterable": below, counter: bounded(done + rows)}

    done = state[counter]
    for page in read(node.ex_iterable, state["examples_iterable"]):
        if rows := rows_of(done, len(page.table)):
            table = page.table[rows.start : rows.stop : rows.step]
            yield Page(table, partial(_after_kept, _nested(page, partial(nest, done)), rows))
        done = bounded(done + len(page.table))


def _after_kept(page: Page, kept: Sequence[int], rows: int) -> State | None:
    return page.after(int(kept[rows - 1]) + 1) or (end_of(page) if rows == len(kept) else None)


def concatenated(node: Any, state: State, read: Read) -> Pages:
    def nest(states: list[State], number: int, below: State, _: int) -> State:
        states = [*states[:number], below, *states[number + 1 :]]
        return {**state, "ex_iterable_idx": number, "ex_iterables": states}

    states = state["ex_iterables"]
    for number in range(state["ex_iterable_idx"], len(states)):
        page = None
        for below in read(node.ex_iterables[number], states[number]):
            yield (page := _nested(below, partial(nest, states, number)))
        states = end_of(page)["ex_iterables"] if page else states


def side_by_side(node: Any, state: State, read: Read) -> Pages:
    """The datasets come in pages of one size. Those that end first are padded with nulls."""

    def after(pages: tuple[Page | None, ...], ends: list[State], rows: int) -> State:
        pairs = zip(pages, ends, strict=True)
        states = [b.after(min(rows, len(b.table))) if b else end for b, end in pairs]
        return {**state, "ex_iterables": states}

    ends = state["ex_iterables"]
    for pages in zip_longest(*map(read, node.ex_iterables, ends)):
        tables = [page.table for page in pages if page]
        length = max(map(len, tables))
        columns = {
            name: pa.chunked_array([*column.chunks, pa.nulls(length - len(table), column.type)])
            for table in tables
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        yield Page(pa.table(columns), partial(after, pages, ends))
        ends = after(pages, ends, length)["ex_iterables"]


def repeated(node: Any, state: State, read: Read) -> Pages:
    def nest(number: int, below: State, _: int) -> State:
        return {**state, "repeat_index": number, "examples_iterable": below}

    start = state["examples_iterable"]
    first = state["repeat_index"]
    for number in count(first) if node.num_times is None else range(first, node.num_times):
        page = None
        for page in read(salted(node.ex_iterable, number), start):
            yield _nested(page, partial(nest, number))
        if page is None and start is None:
            return
        start = None


def rebatched(node: Any, state: State, read: Read) -> Pages:
    return in_sizes(uncut(node, state, read), node)


def uncut(node: Any, state: State, read: Read) -> Pages:
    """The rows and states of a rebatching node, in the tables of the node below it."""

    def nest(below: State, rows: int) -> State:
        counts = {"num_chunks_since_previous_state": min(rows, 1), "cropped_chunk_length": rows}
        return {**state, "examples_iterable": below, "previous_state": None, **counts}

    below = state["previous_state"] or state["examples_iterable"]
    rows = state["cropped_chunk_length"]
    # A state that stock's node saved also counts the whole chunks that the node has cut.
    chunks = state["num_chunks_since_previous_state"] - bool(rows)
    chunk_size = 1 if _interleaves(node.ex_iterable) else node.batch_size
    pages = read(node.ex_iterable, below)
    while chunks and (page := next(pages, None)):
        lengths = list(map(len, page.table.to_batches(chunk_size)))[:chunks]
        chunks -= len(lengths)
        if sum(lengths) < len(page.table):
            pages, rows = chain([page], pages), rows + sum(lengths)
        else:
            below = end_of(page)
    yield from resumable(pages, below, rows, nest)


def _interleaves(node: Any) -> bool:
    """Whether stock would give each of these rows a table of its own."""
    while hasattr(node, "ex_iterable") and not hasattr(node, "batch_size"):
        node = node.ex_iterable
    return hasattr(node, "stopping_strategy")


def resumable(pages: Pages, start: State, skip: int, nest: Nest) -> Pages:
    """The pages after their first `skip` rows, with a state after every row.

    Where the node below has none, `nest` gets its last one, and the rows handed out since.
    """

    def after(page: Page, start: State, skip: int, rows: int) -> State:
        exact = page.after(skip + rows)
        return nest(exact, 0) if exact else nest(start, skip + rows)

    for page in pages:
        if skip < len(page.table):
            yield Page(page.table.slice(skip), partial(after, page, start, skip))
        start, skip = end_of(page), max(0, skip - len(page.table))


def in_sizes(pages: Pages, rebatcher: Any) -> Pages:
    """The same rows, in pages of the size that a rebatching node asks for."""

    def after(cuts: list[tuple[Page, int, int]], rows: int) -> State | None:
        for page, start, length in cuts:
            if rows <= length:
                return page.after(start + rows)
            rows -= length
        raise IndexError(rows)

    def gathered(cuts: list[tuple[Page, int, int]]) -> Page:
        tables = [page.table.slice(start, length) for page, start, length in cuts]
        return Page(stacked(tables), partial(after, cuts))

    size = max(0, rebatcher.batch_size or 0) or math.inf
    cuts, room = [], size
    for page in pages:
        start = 0
        while start < len(page.table):
            length = int(min(room, len(page.table) - start))
            cuts.append((page, start, length))
            start, room = start + length, room - length
            if not room:
                yield gathered(cuts)
                cuts, room = [], size
    if cuts and not (rebatcher.drop_last_batch and size < math.inf):
        yield gathered(cuts)


def stacked(tables: list[pa.Table]) -> pa.Table:
    """Another builder's media have no context, and a dataset that has ended has no columns."""
    return tables[0] if len(tables) == 1 else pa.concat_tables(tables, promote_options="default")


def whole(table: pa.Table, state: State) -> Page:
    """A page whose state is known only at its end."""
    length = len(table)
    return Page(table, lambda rows: state if rows == length else None)


def end_of(page: Page) -> State:
    state = page.after(len(page.table))
    assert state is not None
    return state


def _nested(page: Page, nest: Nest) -> Page:
    return Page(page.table, lambda rows: (below := page.after(rows)) and nest(below, rows))


# For `interleave_datasets`, stock's node would cut a table for each row.


class Pick(NamedTuple):
    """One row of one of the datasets."""

    page: Page
    row: int
    size: int


Turn = tuple[Pick, Callable[[], State]]
"""A row of the mixture, and the state after it."""


def interleaved(node: Any, state: State, read: Read, starts: list[State]) -> Pages:
    """`starts` are the states in which the datasets begin."""
    turns = _turns(node, state, read, starts)
    most_rows = 1  # Grows, so that the first rows do not wait for more data than they need.
    while True:
        group: list[Turn] = []
        size = 0
        try:
            for turn in turns:
                group.append(turn)
                size += turn[0].size
                if len(group) == most_rows or size >= BYTES_AT_ONCE:
                    break
        except Exception:
            if group:
                yield _gathered(group)
            raise
        if not group:
            return
        yield _gathered(group)
        most_rows = min(4 * most_rows, ROWS_AT_ONCE)


def _turns(node: Any, state: State, read: Read, starts: list[State]) -> Iterator[Turn]:
    """As in `datasets`, a dataset is exhausted as soon as its last row is handed out."""

    def picks(number: int, start: State) -> Iterator[Pick]:
        for page in uncut(node.ex_iterables[number], start, read):
            size = page.table.nbytes // len(page.table)
            yield from (Pick(page, row, size) for row in range(len(page.table)))

    dealer = copy.copy(node)
    dealer._state_dict = dealt = dict(state)
    saved = [s or start for s, start in zip(state["previous_states"], starts, strict=True)]
    queues = list(map(picks, range(len(saved)), saved))
    reached: list[Pick | State] = list(saved)
    ahead: list[Pick | None] = [None] * len(saved)
    exhausted = list(state["is_exhausted"])
    is_over = any if node.stopping_strategy == "first_exhausted" else all
    restarts = node.stopping_strategy == "all_exhausted"
    for number in dealer._get_indices_iterator():
        if is_over(exhausted):
            return
        if exhausted[number] and not restarts:
            continue
        if pick := ahead[number] or next(queues[number], None):
            reached[number] = pick
        ahead[number] = next(queues[number], None)
        if not ahead[number]:
            exhausted = [*exhausted[:number], True, *exhausted[number + 1 :]]
            if restarts and not is_over(exhausted):
                queues[number], reached[number] = picks(number, starts[number]), starts[number]
        if pick:
            yield pick, partial(_state, dict(dealt), tuple(reached), exhausted)


def _state(dealt: State, reached: tuple[Pick | State, ...], exhausted: list[bool]) -> State:
    states = [r.page.after(r.row + 1) if isinstance(r, Pick) else r for r in reached]
    return {**dealt, "previous_states": states, "is_exhausted": exhausted}


def _gathered(group: list[Turn]) -> Page:
    """The rows of one page come in their order, so each page contributes one slice."""
    places: dict[int, list[int]] = {}
    for place, (pick, _) in enumerate(group):
        places.setdefault(id(pick.page), []).append(place)
    firsts = [(group[run[0]][0], len(run)) for run in places.values()]
    slices = stacked([pick.page.table.slice(pick.row, length) for pick, length in firsts])
    (table,) = take_each(slices, [np.argsort(np.concatenate(list(places.values())))])
    return Page(table, lambda rows: group[rows - 1][1]())
