"""Our nodes in a stream's chain. They leave media encoded, and keep no state of their own.

The steps of `datasets` work on decoded rows. They would decode what is then dropped, and fill a
later shuffle buffer with pixels.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any, Self

import datasets
import numpy as np
import pyarrow as pa

from ..._columns.late import LATE, late_columns, merged, unpack, with_late
from ..._tar.buffers import Ints
from .. import internals
from ..features.base import (
    Json,
    Tokens,
    leaves,
    map_leaves,
    padded,
    recast,
)
from ..rows.casts import cast_rows, cast_table, cast_value, is_finished
from ..rows.late import declared_rows, declared_table
from ..rows.values import (
    Row,
    one_array,
    python_values,
)
from .inlet import adopted, inlets_of, late_names, merger, over


class Link(internals.Node):
    """A node above one other, to which it leaves shuffling and sharding."""

    def __init__(self, ex_iterable: Any) -> None:
        super().__init__()
        self.ex_iterable = ex_iterable

    @property
    def num_shards(self) -> Any:
        return self.ex_iterable.num_shards

    def shuffle_data_sources(self, *arguments: Any, **keywords: Any) -> Self:
        return self._over(self.ex_iterable.shuffle_data_sources(*arguments, **keywords))

    def shard_data_sources(self, *arguments: Any, **keywords: Any) -> Self:
        return self._over(self.ex_iterable.shard_data_sources(*arguments, **keywords))

    def reshard_data_sources(self, *arguments: Any, **keywords: Any) -> Self:
        return self._over(self.ex_iterable.reshard_data_sources(*arguments, **keywords))

    def _init_state_dict(self) -> Any:
        self._state_dict = self.ex_iterable._init_state_dict()
        return self._state_dict

    def _over(self, ex_iterable: Any) -> Self:
        link: Self = over(self, [ex_iterable])
        return link


class KeepingFeatures(Link):
    """A node whose rows have the features of those below it."""

    @property
    def is_typed(self) -> Any:
        return self.ex_iterable.is_typed

    @property
    def features(self) -> Any:
        return self.ex_iterable.features


class Step(Link):
    """Works on each table by itself, or on each row where the chain below has no tables."""

    def apply(self, table: pa.Table) -> tuple[pa.Table, Ints | None]:
        """The new table, and which rows of the old one it has. None stands for all."""
        raise NotImplementedError

    @property
    def iter_arrow(self) -> Any:
        return self.ex_iterable.iter_arrow and self._iter_arrow

    def _iter_arrow(self) -> Iterator[tuple[Any, pa.Table]]:
        return ((key, self.apply(table)[0]) for key, table in self.ex_iterable.iter_arrow())


class Rename(Step):
    """Keeps the columns in `names`, under their new names, and late fields that are not `old`."""

    def __init__(self, ex_iterable: Any, names: dict[str, str], old: Collection[str]) -> None:
        super().__init__(ex_iterable)
        self.names, self._removed = names, set(old).difference(names)

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        for key, row in self.ex_iterable:
            late = {LATE: self._late(row[LATE])} if LATE in row else {}
            yield key, {new: row.get(old) for old, new in self.names.items()} | late

    def apply(self, table: pa.Table) -> tuple[pa.Table, None]:
        kept = [name for name in self.names if name in table.column_names]
        renamed = table.select(kept).rename_columns([self.names[name] for name in kept])
        return with_late(renamed, self._late(late_columns(table))), None

    def _late(self, late: dict[str, Any]) -> dict[str, Any]:
        return {self.names.get(n, n): late[n] for n in late if n not in self._removed}


class WithoutLate(KeepingFeatures, Step):
    """Leaves late values out with a warning, or stops at the first if the stream `is_stored`."""

    def __init__(self, ex_iterable: Any, features: datasets.Features, is_stored: bool) -> None:
        super().__init__(ex_iterable)
        self._features, self.is_stored = features, is_stored

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        return declared_rows(self.ex_iterable, self._features, late_names(self), self.is_stored)

    def apply(self, table: pa.Table) -> tuple[pa.Table, None]:
        return declared_table(table, self.is_stored), None


class ColumnFilter(Step):
    """Keeps the rows for whose values in the columns of `inputs` the function is true."""

    def __init__(
        self, ex_iterable: Any, function: Callable[..., Any], inputs: datasets.Features
    ) -> None:
        super().__init__(ex_iterable)
        self._function, self._inputs, self._schema = function, inputs, inputs.arrow_schema

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        for key, row in self.ex_iterable:
            if self._function(*(cast_value(row.get(n), f) for n, f in self._inputs.items())):
                yield key, row

    def apply(self, table: pa.Table) -> tuple[pa.Table, Ints]:
        given = cast_table(table, self._inputs, self._schema, for_rows=True)
        late, columns = late_columns(table), []
        for name, feature in self._inputs.items():
            columns.append(python_values(one_array(given[name]), feature))
            if name in late:
                parts = (data and unpack(data) for data in late[name].to_pylist())
                columns[-1] = list(map(merged, columns[-1], parts))
        mask = np.fromiter(map(bool, map(self._function, *columns)), bool, len(table))
        return table.filter(mask), np.flatnonzero(mask)


class Fold(Step):
    """Makes each table one row of lists. Stock's `batch` would lose its media's context."""

    def __init__(self, ex_iterable: Any, features: datasets.Features) -> None:
        super().__init__(ex_iterable)
        self._features, self._schema = features, features.arrow_schema

    def apply(self, table: pa.Table) -> tuple[pa.Table, Ints]:
        table = cast_table(declared_table(table), self._features, self._schema)
        offsets = pa.array([0, len(table)], pa.int32())
        columns = [pa.ListArray.from_arrays(offsets, one_array(c)) for c in table.columns]
        return pa.table(columns, table.column_names), np.array([len(table) - 1])


class Cast(Step):
    """Casts some columns of rows that `datasets` takes as cast already, or has no features for."""

    def __init__(self, ex_iterable: Any, columns: Any, features: Any, tokens: Tokens) -> None:
        super().__init__(ex_iterable)
        self._columns, self._features, self._tokens = datasets.Features(columns), features, tokens

    @property
    def is_typed(self) -> bool:
        return self._features is not None

    @property
    def features(self) -> Any:
        return self._features

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        return cast_rows(self.ex_iterable, adopted(self._columns, self), self._tokens)

    def apply(self, table: pa.Table) -> tuple[pa.Table, None]:
        cast = cast_table(table, self._columns, self._columns.arrow_schema)
        columns = {
            name: (cast if name in self._columns else table)[name] for name in table.column_names
        }
        return pa.table(columns), None


def with_casts(chain: Any, features: datasets.Features | None, tokens: Tokens) -> Any:
    """After a `filter` or a `map` with features, `datasets` changes features but not rows."""
    if not (features and chain.is_typed and chain.features) or chain.iter_arrow:
        return chain
    changed = {name: f for name, f in features.items() if f != chain.features.get(name, f)}
    return Cast(chain, changed, features, tokens) if changed else chain


class Align(Step):
    """Brings one of several datasets that are concatenated or interleaved to their common features.

    `datasets` does so only at the end of the chain, and judges all rows by the first dataset's.
    """

    def __init__(
        self, ex_iterable: Any, combined: Any, features: datasets.Features, tokens: Tokens
    ) -> None:
        super().__init__(ex_iterable)
        self.common, self._tokens = adopted(features, ex_iterable), tokens
        self._in_tables, self._schema = self.common, self.common.arrow_schema
        self._pads = not kind_of(combined).startswith("Horizontally")
        # `datasets` asks the first node for the features of all, and a shuffle may put any first.
        self._is_typed, self._typed_by = combined.is_typed, combined.features
        # If the first dataset's rows are decoded, `datasets` decodes those of no other.
        self._decodes = combined.is_typed and not all(n.is_typed for n in combined.ex_iterables)
        # A worker's share may lack the one dataset that has no tables. Stock would then interleave
        # whole tables in place of rows, and pass over our decoding.
        needs_rows = self._decodes or "Cycling" in kind_of(combined)
        self._hides_tables = needs_rows and not combined.iter_arrow

    @property
    def iter_arrow(self) -> Any:
        return None if self._hides_tables else super().iter_arrow

    @property
    def is_typed(self) -> Any:
        return self._is_typed

    @property
    def features(self) -> Any:
        return self._typed_by

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        rows: Iterator[tuple[Any, Row]] = iter(self.ex_iterable)
        blank = dict.fromkeys(self.common if self._decodes and self._pads else ())
        if self.ex_iterable.is_typed:
            return ((key, blank | row) for key, row in rows)
        if not any(inlets_of(self)):
            rows = self._with_json_parsed(rows)
        if not self._decodes:
            return rows
        names = *self.common, LATE
        texts = {n: f for n, f in self.common.items() if f != self._in_tables[n]}
        rows = (
            (key, blank | {n: padded(row[n], texts.get(n)) for n in names if n in row})
            for key, row in rows
        )
        rows = cast_rows(rows, self.common, self._tokens, is_finished)
        return merger(self.common, self).rows(rows)

    def _with_json_parsed(self, rows: Iterator[tuple[Any, Row]]) -> Iterator[tuple[Any, Row]]:
        """Another builder's rows may hold JSON as text, which stock's feature tells from a str."""
        stock = {
            name: map_leaves(feature, lambda f: datasets.Json() if _is_json(f) else None)
            for name, feature in self.common.items()
            if any(map(_is_json, leaves(feature)))
        }
        return cast_rows(rows, stock, None)

    def apply(self, table: pa.Table) -> tuple[pa.Table, None]:
        present = set(table.column_names)
        schema = pa.schema(field for field in self._schema if self._pads or field.name in present)
        return cast_table(table, self._in_tables, schema), None

    def with_text(self, names: list[str]) -> Self:
        """A copy whose tables have these columns as JSON text."""
        twin = copy.copy(self)
        twin._in_tables = datasets.Features(self._in_tables | dict.fromkeys(names, Json()))
        twin._schema = twin._in_tables.arrow_schema
        return twin


def aligned(chain: Any, features: datasets.Features, tokens: Tokens) -> Any:
    """A chain that ends by combining datasets, with an `Align` above each of them."""

    def align(node: Any) -> Any:
        if kind_of(node) == "RebatchedArrowExamplesIterable":  # Interleaving needs these on top.
            return recast(node, type(node), ex_iterable=align(node.ex_iterable))
        return node if isinstance(node, Align) else Align(node, chain, features, tokens)

    return recast(chain, type(chain), ex_iterables=list(map(align, chain.ex_iterables)))


def kind_of(node: Any) -> str:
    return type(node).__name__


def _is_json(feature: Any) -> bool:
    return isinstance(feature, datasets.Json) and feature.decode
