"""A `Stream` as the innermost iterable of an `IterableDataset`. It hands out encoded tables."""

import copy
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from .._reader.stream import Delivery, Stream
from . import host
from .features import Origin
from .schemas import conformed
from .values import as_dicts, one_array, python_values

STATE_VERSION = 1


class ShardsIterable(host.BaseExamplesIterable):
    """Declares no features, so that `datasets` decodes as late as it can: after a shuffle buffer,
    and after rows and columns were dropped."""

    def __init__(
        self, stream: Stream, features: datasets.Features, origin: Origin, takes_epoch: bool = False
    ) -> None:
        super().__init__()
        self.stream, self.origin = stream, origin
        self._features, self._takes_epoch = features, takes_epoch
        self._sleep_on_threads_shutdown = False

    @property
    def iter_arrow(self) -> Callable[[], Iterator[tuple[Any, pa.Table]]]:
        from .hooks import install

        install()  # `datasets` asks for this before every pass, also after `unregister()`.
        return self._iter_arrow

    @property
    def num_shards(self) -> int:
        return self.stream.part_count

    def _iter_arrow(self) -> Iterator[tuple[Any, pa.Table]]:
        """The key of a table, which `datasets` only passes on, is its `Delivery.bookmarks`."""
        state = self._checked_state()
        with closing(self._tables(state)) as tables:
            for table, checkpoint, bookmarks in tables:
                state["checkpoint"], state["rows"] = checkpoint, 0
                yield bookmarks, table

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        state, features = self._checked_state(), self._features
        with closing(self._tables(state)) as tables:
            for table, checkpoint, _ in tables:
                columns = [
                    python_values(one_array(table[name]), features[name]) for name in features
                ]
                for row in as_dicts(list(features), columns, len(table)):
                    state["rows"] += 1
                    yield 0, row
                state["checkpoint"], state["rows"] = checkpoint, 0

    def _tables(self, state: dict[str, Any]) -> Generator[Delivery, None, None]:
        schema, skip = self._features.arrow_schema, state["rows"]
        with closing(self.stream.tables(state["checkpoint"])) as tables:
            # At exit, Python would close an unfinished pass only after emptying our modules.
            weakref.finalize(tables, _close, weakref.ref(tables))
            for table, checkpoint, bookmarks in tables:
                if skip < len(table):
                    rest = conformed(table.slice(skip), self._features, schema)
                    yield Delivery(rest, checkpoint, None if skip else bookmarks)
                skip = max(0, skip - len(table))

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = self._new_state()
        return self._state_dict

    def _new_state(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, **self.stream.identity, "checkpoint": None, "rows": 0}

    def _checked_state(self) -> dict[str, Any]:
        """`datasets` fills in a loaded state without telling us, so it is checked on first use."""
        state: dict[str, Any] = self._state_dict or self._new_state()
        if state["version"] != STATE_VERSION:
            raise ValueError(
                f"The state has version {state['version']}, which this release of "
                "webdataset-builder does not know. Upgrade it."
            )
        self.stream.check(state)
        return state

    def shuffle_data_sources(self, generator: np.random.Generator) -> "ShardsIterable":
        listed = list(self.stream.listed)
        order = list(range(len(listed)))
        copy.deepcopy(generator).shuffle(order)
        stream = replace(self.stream, listed=[listed[number] for number in order])
        return ShardsIterable(stream, self._features, self.origin, takes_epoch=True)

    def shift_rngs(self, value: int) -> "ShardsIterable":
        """Right after a shuffle, `value` is the epoch. After sharding, it is a worker's number."""
        is_epoch = self._takes_epoch and self.stream.reader.options.shuffle
        return self._over(replace(self.stream, epoch=value) if is_epoch else self.stream)

    def shard_data_sources(
        self, num_shards: int, index: int, contiguous: bool = True
    ) -> "ShardsIterable":
        members = self.split_shard_indices_by_worker(num_shards, index, contiguous=contiguous)
        return self._over(self.stream.part(index, num_shards, members))

    def reshard_data_sources(self) -> "ShardsIterable":
        return self._over(self.stream.resharded())

    def _over(self, stream: Stream) -> "ShardsIterable":
        return ShardsIterable(stream, self._features, self.origin)


def _close(reference: Callable[[], Any]) -> None:
    if (generator := reference()) and not generator.gi_running:
        generator.close()


def sources_of(iterable: Any) -> Iterator[ShardsIterable]:
    """Our iterables at the bottom of a chain of those of `datasets`."""
    if isinstance(iterable, ShardsIterable):
        yield iterable
    elif hasattr(iterable, "ex_iterable"):
        yield from sources_of(iterable.ex_iterable)
    else:
        for inner in getattr(iterable, "ex_iterables", ()):
            yield from sources_of(inner)
