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
from ..._stream.checkpoint import Checkpoint
from ..._stream.stream import Stream
from .. import internals
from ..features.base import Origin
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
from .states import Page, Pages, Progress, State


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
        self._features, self.late_names = features, LateNames()
        self._takes_epoch = False
        self.epoch = 0
        """From `set_epoch`. `stream.epoch` stays 0 where `take` or `skip` pins the order."""
        self._sleep_on_threads_shutdown = False

    @property
    def skips(self) -> bool:
        return self.origin.on_error == "skip"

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
        progress, features = self._progress(), self._features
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
        schema = self._features.arrow_schema
        options = self.stream.reader.plan.order
        with closing(self.stream.batches(self.stream.checkpoint(state))) as batches:
            # At exit, Python would close an unfinished pass only after emptying our modules.
            weakref.finalize(batches, _close, weakref.ref(batches))
            for batch in batches:
                epoch = self.epoch + (batch.after(1).repeats if options.repeat else 0)
                table = conformed(batch.table, self._features, schema)
                table = with_context(
                    table, batch.table, self.skips, self.stream.refills, f"{options.seed} {epoch}"
                )
                table = with_late(table, late_columns(batch.table))
                yield Page(table, partial(self._state_after, batch.after))

    def _state_after(self, after: Callable[[int], Checkpoint], rows: int) -> State:
        return self.stream.state(after(rows))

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
        shuffled = self._over(stream)
        shuffled._takes_epoch = True
        return shuffled

    def shift_rngs(self, value: int) -> "ShardsIterable":
        """Right after a shuffle, `value` is the epoch. After sharding, it is a worker's number."""
        return self._over(replace(self.stream, epoch=value) if self._takes_epoch else self.stream)

    def shard_data_sources(
        self, num_shards: int, index: int, contiguous: bool = True
    ) -> "ShardsIterable":
        numbers = self.split_shard_indices_by_worker(num_shards, index, contiguous=contiguous)
        return self._over(self.stream.share(index, num_shards, numbers))

    def reshard_data_sources(self) -> "ShardsIterable":
        return self._over(self.stream.resharded())

    def _over(self, stream: Stream) -> "ShardsIterable":
        inlet = ShardsIterable(stream, self._features, self.origin, self.has_tables)
        inlet.epoch, inlet.late_names = self.epoch, self.late_names
        return inlet


def _close(reference: Callable[[], Any]) -> None:
    if (generator := reference()) and not generator.gi_running:
        generator.close()


def nodes_below(node: Any) -> list[Any]:
    return [node.ex_iterable] if hasattr(node, "ex_iterable") else getattr(node, "ex_iterables", [])


def inlets_of(chain: Any) -> Iterator[ShardsIterable]:
    return (node for node in _innermost(chain) if isinstance(node, ShardsIterable))


def adopted(features: datasets.Features, chain: Any) -> datasets.Features:
    """Features to decode a chain's rows with.

    Media that went through a user's function have lost their context. They are skipped when
    corrupt only if every dataset in the chain skips.
    """
    origin = next((inlet.origin for inlet in inlets_of(chain)), Origin())
    all_skip = all(isinstance(node, ShardsIterable) and node.skips for node in _innermost(chain))
    return adopt(features, origin if all_skip else replace(origin, on_error="raise"))


def merger(features: Any, chain: Any) -> Merger:
    names = next((inlet.late_names for inlet in inlets_of(chain)), LateNames())
    return Merger(features, partial(adopted, chain=chain), names)


def late_names(chain: Any) -> list[LateNames]:
    return [inlet.late_names for inlet in inlets_of(chain)]


def _innermost(chain: Any) -> Iterator[Any]:
    if below := nodes_below(chain):
        for node in below:
            yield from _innermost(node)
    else:
        yield chain
