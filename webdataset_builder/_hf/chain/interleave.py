"""`interleave_datasets` on whole tables. Stock's node cuts a table for each row."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._columns.take import take_each
from ..rows.decoding import BYTES_AT_ONCE, ROWS_AT_ONCE
from .states import Page, Pages, Read, State
from .tables import stacked, uncut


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
