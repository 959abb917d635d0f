"""The method `.shuffle(seed, buffer_size)`, with a buffer that a state can bring back.

Rows arrive in blocks of half a buffer. After each block comes a round, in which every row leaves
with a chance of one half, as in stock's buffer. But here a row's round is drawn as it arrives, and
is never far off. So a state need only name the oldest block, and a resumed pass reads from there.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, count, islice
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from ..._columns.encode import take_each
from ..._order.random import draws
from ..._tar.buffers import Ints
from .states import Page, Pages, Progress, Read, State, copied
from .tables import end_of, stacked

KIND = "BufferShuffledExamplesIterable"
# Fewer than one row in a hundred would stay in stock's buffer for more rounds than this.
LONGEST_STAY = 7
PAGE_SIZE = 8 << 20

Block = TypeVar("Block", pa.Table, list[Any])


class Mark(NamedTuple):
    """A place in the rows below: a state, and the number of rows after it."""

    below: Any
    skip: int


class Round(NamedTuple, Generic[Block]):
    pieces: list[Block]
    order: Ints
    """The rows that are yet to leave, by their numbers in the pieces laid end to end."""
    after: Callable[[int], State]


def seed_of(node: Any) -> int:
    return int(copy.deepcopy(node.generator).integers(1 << 63))


def start(node: Any, below: State) -> State:
    """`block` is the oldest block, and `rows` counts those that have left in this `round`."""
    counts = dict.fromkeys(("skip", "block", "round", "rows"), 0)
    return {"examples_iterable": below, "seed": seed_of(node), "size": node.buffer_size, **counts}


def pages(node: Any, state: State, read: Read) -> Pages:
    blocks = _blocks_of_tables(read(node.ex_iterable, state["examples_iterable"]), state)
    for pieces, order, after in _rounds(blocks, state, take_each):
        table = stacked(pieces)
        step = max(1, len(table) * PAGE_SIZE // (table.nbytes + 1))
        firsts = range(0, len(order), step)
        tables = take_each(table, (order[first : first + step] for first in firsts))
        for first, taken in zip(firsts, tables, strict=True):
            yield Page(taken, partial(_after_page, after, first))
        del table, tables, pieces[:]


def rows(below: Any, progress: Progress) -> Iterator[Any]:
    """For a chain without tables. `below` is the `Run` of the node below."""

    def blocks() -> Iterator[tuple[Mark, list[Any]]]:
        below.load_state_dict(state["examples_iterable"])
        mark = Mark(state["examples_iterable"], state["skip"])
        arriving = islice(below, mark.skip, None)
        while block := list(islice(arriving, _block_size(state))):
            following = Mark(below.state_dict(), 0)
            yield mark, block
            mark = following

    state = progress.read()
    for pieces, order, after in _rounds(blocks(), state, _take_from_list):
        leaving = list(chain(*pieces))
        for number, row in enumerate(order.tolist(), 1):
            progress.now = partial(after, number)
            yield leaving[row]
        del leaving, pieces[:]


def _rounds(
    blocks: Iterable[tuple[Mark, Block]],
    state: State,
    take: Callable[[Block, Sequence[Ints]], Iterable[Block]],
) -> Iterator[Round[Block]]:
    longest, size = min(LONGEST_STAY, state["size"] - 1), _block_size(state)
    marks: deque[tuple[int, Mark]] = deque(maxlen=longest + 1)
    waiting: dict[int, list[tuple[Block, Ints]]] = {}

    def leave(number: int, leaving: list[tuple[Block, Ints]]) -> Iterator[Round[Block]]:
        done = state["rows"] if number == state["round"] else 0
        if leaving:
            order = np.concatenate([keys for _, keys in leaving]).argsort()[done:]
            pieces = [leaving.pop(0)[0] for _ in range(len(leaving))]
            yield Round(pieces, order, partial(_after, state, *marks[0], number, done))

    numbers = count(state["block"])
    for (mark, block), number in zip(blocks, numbers, strict=False):
        marks.append((number, mark))
        keys = draws(number * size, number * size + len(block), state["seed"])
        # A row stays one round for each trailing zero bit of its draw. The first block has no round
        # of its own, so that the first rows too are drawn from a full buffer.
        stays = np.log2(keys & -keys | (keys == 0)).astype(np.int64) + (number == 0)
        rounds = number + np.minimum(stays, longest)
        due = [each for each in np.unique(rounds).tolist() if each >= state["round"]]
        groups = [np.flatnonzero(rounds == each) for each in due]
        for each, group, piece in zip(due, groups, take(block, groups), strict=True):
            waiting.setdefault(each, []).append((piece, keys[group]))
        is_last = len(block) < size
        del block
        if not is_last:
            yield from leave(number, waiting.pop(number, []))
    # What is left leaves in one round, which is that of the first block that was not full.
    if waiting:
        leaving = [piece for each in sorted(waiting) for piece in waiting.pop(each)]
        yield from leave(marks[-1][0] + (not is_last), leaving)


def _after(state: State, block: int, mark: Mark, number: int, done: int, rows: int) -> State:
    place = {"examples_iterable": copied(mark.below), "skip": mark.skip, "block": block}
    return {**state, **place, "round": number, "rows": done + rows}


def _after_page(after: Callable[[int], State], before: int, rows: int) -> State:
    return after(before + rows)


def _blocks_of_tables(below: Pages, state: State) -> Iterator[tuple[Mark, pa.Table]]:
    size, before, first = _block_size(state), state["examples_iterable"], state["skip"]
    mark, tables, room = Mark(before, first), [], size
    for page in below:
        while first < len(page.table):
            tables.append(page.table.slice(first, room))
            first, room = first + len(tables[-1]), room - len(tables[-1])
            if not room:
                yield mark, stacked(tables)
                exact = page.after(first)
                mark, tables, room = Mark(exact, 0) if exact else Mark(before, first), [], size
        before, first = end_of(page), first - len(page.table)
    if tables:
        yield mark, stacked(tables)


def _take_from_list(block: list[Any], groups: Sequence[Ints]) -> list[list[Any]]:
    return [[block[row] for row in group.tolist()] for group in groups]


def _block_size(state: State) -> int:
    return max(1, int(state["size"]) // 2)
