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

from .._reader.batch import Batch
from .._stream.checkpoint import Checkpoint
from .._stream.stream import Stream
from . import host
from .features import Origin
from .schemas import conformed
from .values import as_dicts, one_array, python_values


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
        return self.stream.share_count

    def _iter_arrow(self) -> Iterator[tuple[Any, pa.Table]]:
        state = self._state_dict or self._init_state_dict()
        with closing(self._batches(state)) as batches:
            for table, _, after in batches:
                state.update(self._state(after(len(table))))
                yield (lambda rows, after=after: self._state(after(rows))), table

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        state, features = self._state_dict or self._init_state_dict(), self._features
        with closing(self._batches(state)) as batches:
            for table, _, after in batches:
                columns = [
                    python_values(one_array(table[name]), features[name]) for name in features
                ]
                for done, row in enumerate(as_dicts(list(features), columns, len(table)), 1):
                    state.update(self._state(after(done)))
                    yield 0, row

    def _batches(self, state: dict[str, Any]) -> Generator[Batch[Checkpoint], None, None]:
        if state["version"] != 1 and state["checkpoint"] is None:
            state = state | {"checkpoint": self.stream.start.as_json()}
        schema = self._features.arrow_schema
        with closing(self.stream.batches(self.stream.checkpoint(state))) as batches:
            # At exit, Python would close an unfinished pass only after emptying our modules.
            weakref.finalize(batches, _close, weakref.ref(batches))
            for batch in batches:
                yield batch._replace(table=conformed(batch.table, self._features, schema))

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = self._state(self.stream.start) | {"checkpoint": None}
        return self._state_dict

    def _state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """`datasets` loads only the keys that a state already has, so version 1's are there too."""
        return self.stream.state(checkpoint) | {"shards": None, "rows": 0}

    def shuffle_data_sources(self, generator: np.random.Generator) -> "ShardsIterable":
        listed = list(self.stream.listed)
        order = list(range(len(listed)))
        copy.deepcopy(generator).shuffle(order)
        stream = replace(self.stream, listed=[listed[number] for number in order])
        return ShardsIterable(stream, self._features, self.origin, takes_epoch=True)

    def shift_rngs(self, value: int) -> "ShardsIterable":
        """Right after a shuffle, `value` is the epoch. After sharding, it is a worker's number."""
        return self._over(replace(self.stream, epoch=value) if self._takes_epoch else self.stream)

    def shard_data_sources(
        self, num_shards: int, index: int, contiguous: bool = True
    ) -> "ShardsIterable":
        members = self.split_shard_indices_by_worker(num_shards, index, contiguous=contiguous)
        return self._over(self.stream.share(index, num_shards, members))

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
