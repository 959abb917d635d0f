"""The inlet: the innermost node of a chain, which hands out a `Stream` as encoded tables."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ..._columns.late import LATE, late_columns, with_late
from ..._columns.types import JSON
from ..._order.epoch import Cut
from ..._stream.checkpoint import Checkpoint
from ..._stream.shuffle import BATCH_ASPECT
from ..._stream.stream import Stream
from ..._tar.keys import KEY, URL
from .. import internals
from ..features.base import Json, Origin, recast
from ..features.schemas import adopt, conformed
from ..rows.late import LateNames, Merger, declared_table, packed_rows
from ..rows.values import (
    Row,
    as_dicts,
    json_as_text,
    one_array,
    python_values,
    with_context,
    without_context,
)
from .states import Beginning, Page, Pages, Progress, State


class ShardsIterable(internals.Node):
    """Declares no features, so that `datasets` decodes as late as it can: after a shuffle buffer,
    and after rows and columns were dropped.

    Without `has_tables` it offers only rows, as stock's builder does, for any `datasets` to read.
    """

    def __init__(
        self, stream: Stream, features: datasets.Features, origin: Origin, has_tables: bool
    ) -> None:
        super().__init__()
        self.stream, self.origin, self.has_tables = stream, origin, has_tables
        self.declared, self.late_names = features, LateNames()
        self.beginning = Beginning(stream.epoch)
        """Has the dataset's epoch. `stream.epoch` lags where `take` or `skip` pins the order."""
        self.salts: tuple[int, ...] = ()
        """With seed and epoch, they tell one pass from another for random crops."""
        self.is_pinned = self.is_in_step = self._takes_epoch = False
        self._sleep_on_threads_shutdown = False

    @property
    def skips(self) -> bool:
        return self.origin.on_error == "skip"

    @property
    def has_keys(self) -> bool:
        return URL in self.declared and KEY in self.declared

    @property
    def num_shards(self) -> int:
        return self.stream.share_count

    @property
    def iter_arrow(self) -> Callable[[], Iterator[tuple[int, pa.Table]]] | None:
        return self._iter_arrow if self.has_tables else None

    def _iter_arrow(self) -> Iterator[tuple[int, pa.Table]]:
        progress = self._progress()
        for page in self.pages(progress.read()):
            progress.follow(page)
            yield 0, without_context(declared_table(page.table))

    def __iter__(self) -> Iterator[tuple[int, Row]]:
        progress, features = self._progress(), self.declared
        for table, after in self.pages(progress.read()):
            columns = [python_values(one_array(table[name]), features[name]) for name in features]
            late = packed_rows(table if self.has_tables else declared_table(table))
            for number, row in enumerate(as_dicts(list(features), columns, len(table)), 1):
                progress.now = partial(after, number)
                if late:  # They stay packed until the row is cast, which would drop them.
                    row[LATE] = late[number - 1]
                # The encoder of `datasets` passes over some of the JSON inside lists.
                yield 0, row if self.has_tables else json_as_text(row, features)

    def pages(self, state: State) -> Pages:
        schema = self.declared.arrow_schema
        stream, options = self.stream, self.stream.options
        if state["order_version"] == 1:
            stream = stream.in_first_order()
        with closing(stream.batches(stream.checkpoint(state, self.is_in_step))) as batches:
            # At exit, Python would close an unfinished pass only after emptying our modules.
            weakref.finalize(batches, _close, weakref.ref(batches))
            for batch in batches:
                epoch = self.beginning.epoch + (batch.after(1).repeats if options.repeat else 0)
                name = " ".join(map(str, (options.seed, epoch, *self.salts)))
                aspects = one_array(batch.table[BATCH_ASPECT]) if options.bucket_by else None
                table = conformed(batch.table, self.declared, schema)
                table = with_context(table, batch.table, self.skips, stream.refills, name, aspects)
                table = with_late(table, late_columns(batch.table))
                yield Page(table, partial(_state_after, stream, batch.after))

    def _init_state_dict(self) -> Progress:
        self._state_dict = Progress(self._start)
        return self._state_dict

    def _progress(self) -> Progress:
        """In a copied node, `_state_dict` is a plain dict until `datasets` begins a pass."""
        return self._state_dict if isinstance(self._state_dict, Progress) else Progress(self._start)

    def _start(self) -> State:
        return self.stream.state(self.stream.start)

    def shuffle_data_sources(self, generator: np.random.Generator) -> "ShardsIterable":
        listed = list(self.stream.listed)
        order = list(range(len(listed)))
        copy.deepcopy(generator).shuffle(order)
        stream = replace(self.stream, listed=[listed[number] for number in order])
        return self.over(stream, _takes_epoch=True)

    def shift_rngs(self, value: int) -> "ShardsIterable":
        """`datasets` passes the epoch right after a shuffle, and else a worker's number."""
        return self.over(replace(self.stream, epoch=value) if self._takes_epoch else self.stream)

    def shard_data_sources(
        self, num_shards: int, index: int, contiguous: bool = True
    ) -> "ShardsIterable":
        numbers = self.split_shard_indices_by_worker(num_shards, index, contiguous=contiguous)
        cut = Cut(index, max(1, min(num_shards, self.num_shards)))
        return self.over(self.stream.cut(cut, numbers))

    def reshard_data_sources(self) -> "ShardsIterable":
        return self.over(self.stream.resharded())

    def at(self, beginning: Beginning) -> "ShardsIterable":
        """The `resume` option holds only for the pass that takes it up."""
        is_over = self.stream.earlier and not beginning.resumes
        stream = replace(self.stream, earlier=None, epoch=0) if is_over else self.stream
        return self.over(stream, beginning=beginning)

    def with_text(self, names: list[str]) -> "ShardsIterable":
        """A copy that reads these columns as JSON text, unless the user declared their types."""
        reader = self.stream.reader
        names = [] if reader.plan.selection.declared else names
        reader = reader.with_schema(reader.plan.schema | dict.fromkeys(names, JSON))
        declared = datasets.Features(self.declared | dict.fromkeys(names, Json()))
        return self.over(replace(self.stream, reader=reader), declared=declared)

    def over(self, stream: Stream, **attributes: Any) -> "ShardsIterable":
        fresh = {"stream": stream, "_state_dict": None, "_takes_epoch": False}
        inlet: ShardsIterable = recast(self, ShardsIterable, **fresh | attributes)
        return inlet


def _state_after(stream: Stream, after: Callable[[int], Checkpoint], rows: int) -> State:
    return stream.state(after(rows))


def _close(reference: Callable[[], Any]) -> None:
    if (generator := reference()) and not generator.gi_running:
        generator.close()


def nodes_below(node: Any) -> list[Any]:
    return [node.ex_iterable] if hasattr(node, "ex_iterable") else getattr(node, "ex_iterables", [])


def nodes_of(chain: Any) -> Iterator[Any]:
    yield chain
    for node in nodes_below(chain):
        yield from nodes_of(node)


def inlets_of(chain: Any) -> Iterator[ShardsIterable]:
    return (node for node in nodes_of(chain) if isinstance(node, ShardsIterable))


def over(node: Any, below: list[Any]) -> Any:
    """A copy of a node, above other nodes."""
    twin = copy.copy(node)
    twin._state_dict = None
    if hasattr(node, "ex_iterables"):
        twin.ex_iterables = below
    elif below:
        (twin.ex_iterable,) = below
    return twin


def with_inlets(chain: Any, change: Callable[[ShardsIterable], Any]) -> Any:
    if isinstance(chain, ShardsIterable):
        return change(chain)
    return over(chain, [with_inlets(node, change) for node in nodes_below(chain)])


def with_streams(chain: Any, change: Callable[[Stream], Stream]) -> Any:
    return with_inlets(chain, lambda inlet: inlet.over(change(inlet.stream)))


def salted(chain: Any, salt: int) -> Any:
    """The chain with other random crops. A salt of 0 changes nothing."""
    salts = (salt,) if salt else ()
    return with_inlets(chain, lambda inlet: inlet.over(inlet.stream, salts=inlet.salts + salts))


def adopted(features: datasets.Features, chain: Any) -> datasets.Features:
    """Features to decode a chain's rows with.

    Media that went through a user's function have lost their context. They are skipped when
    corrupt only if every dataset in the chain skips.
    """
    origin = next((inlet.origin for inlet in inlets_of(chain)), Origin())
    innermost = (node for node in nodes_of(chain) if not nodes_below(node))
    all_skip = all(isinstance(node, ShardsIterable) and node.skips for node in innermost)
    refills = any(inlet.stream.refills for inlet in inlets_of(chain))
    on_error = "skip" if all_skip else "raise"
    return adopt(features, replace(origin, on_error=on_error, refills=refills))


def merger(features: Any, chain: Any) -> Merger:
    names = next((inlet.late_names for inlet in inlets_of(chain)), LateNames())
    return Merger(features, partial(adopted, chain=chain), names)


def late_names(chain: Any) -> list[LateNames]:
    return [inlet.late_names for inlet in inlets_of(chain)]
