"""Steps of a stream that leave its media encoded.

Those of `datasets` work on decoded rows. They would decode what is then dropped, and fill a
later shuffle buffer with pixels.
"""

import copy
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, Self

import datasets
import numpy as np
import pyarrow as pa

from .._columns.take import take_each
from . import host
from .casts import cast_table, cast_value
from .values import Row, one_array, python_values

SHUFFLED_AT_ONCE = 8 << 20


class Step(host.BaseExamplesIterable):
    """Gives one table for each table of the chain below, whose state is therefore its own."""

    def __init__(self, ex_iterable: Any) -> None:
        super().__init__()
        self.ex_iterable = ex_iterable

    @property
    def iter_arrow(self) -> Any:
        return self.ex_iterable.iter_arrow and self._iter_arrow

    @property
    def num_shards(self) -> Any:
        return self.ex_iterable.num_shards

    def _init_state_dict(self) -> Any:
        self._state_dict = self.ex_iterable._init_state_dict()
        return self._state_dict

    def shuffle_data_sources(self, generator: np.random.Generator) -> Self:
        return self._over(self.ex_iterable.shuffle_data_sources(generator))

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> Self:
        return self._over(self.ex_iterable.shard_data_sources(num_shards, index, contiguous))

    def reshard_data_sources(self) -> Self:
        return self._over(self.ex_iterable.reshard_data_sources())

    def _over(self, ex_iterable: Any) -> Self:
        step = copy.copy(self)
        step.ex_iterable, step._state_dict = ex_iterable, None
        return step


class Rename(Step):
    """Keeps the columns in `names`, under their new names."""

    def __init__(self, ex_iterable: Any, names: dict[str, str]) -> None:
        super().__init__(ex_iterable)
        self._names = names

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        for key, row in self.ex_iterable:
            yield key, {new: row.get(old) for old, new in self._names.items()}

    def _iter_arrow(self) -> Iterator[tuple[Any, pa.Table]]:
        for key, table in self.ex_iterable.iter_arrow():
            kept = [name for name in self._names if name in table.column_names]
            yield key, table.select(kept).rename_columns([self._names[name] for name in kept])


class Filter(Step):
    """Keeps the rows for whose values in the columns of `inputs` the function is true."""

    def __init__(
        self, ex_iterable: Any, function: Callable[..., Any], inputs: datasets.Features
    ) -> None:
        super().__init__(ex_iterable)
        self._function, self._inputs = function, inputs

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        for key, row in self.ex_iterable:
            if self._function(*(cast_value(row.get(n), f) for n, f in self._inputs.items())):
                yield key, row

    def _iter_arrow(self) -> Iterator[tuple[Any, pa.Table]]:
        inputs, schema = self._inputs, self._inputs.arrow_schema
        for key, table in self.ex_iterable.iter_arrow():
            given = cast_table(table, inputs, schema)
            columns = [python_values(one_array(given[name]), inputs[name]) for name in inputs]
            mask = list(map(bool, map(self._function, *columns)))
            yield key, table.filter(pa.array(mask, pa.bool_()))


def buffer_shuffled(
    tables: Iterator[pa.Table], size: int, generator: np.random.Generator
) -> Iterator[pa.Table]:
    """Whenever `size` rows are held, hands out a random half of them."""
    held: list[pa.Table] = []
    count = 0
    for table in chain(tables, [None]):
        if table is not None:
            held.append(table)
            count += len(table)
        if count >= size or (count and table is None):
            buffer, order = pa.concat_tables(held), generator.permutation(count)
            count = 0 if table is None else size // 2
            step = max(1, len(order) * SHUFFLED_AT_ONCE // (buffer.nbytes + 1))
            leaving, staying = (
                [rows[start : start + step] for start in range(0, len(rows), step)]
                for rows in np.split(order, [len(order) - count])
            )
            taken = take_each(buffer, leaving + staying)
            yield from islice(taken, len(leaving))
            held = list(taken)
            del buffer
